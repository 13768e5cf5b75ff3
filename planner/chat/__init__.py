"""Turns a conversation or a fine-tuning example into tokens and a loss mask. Start with template.py.

A conversation passes through these modules:

    conversations     checks the stored messages, and gives them OpenAI's keys
    turns             splits it into sequences if the template rewrites the past, and counts lost reasoning
    template          applies a chat template, by means of the next four
    render            runs the Jinja, and records which message each part of the text was written for
    response_spans    finds the character ranges of the responses in that one rendering
    inference         finds them the slow way, from each response's prompt. It is the rule, and the fallback
    tags              holds what {% generation %} tags enclose to that rule
    char_to_token     turns character ranges into token ranges
    loss_mask         adds BOS and EOS, and chooses the targets

Before that, once for each template:

    chat_tokenizer    takes the special tokens and the templates from a tokenizer
    template_files    chooses the template's source
    probe_inputs      learns which forms of message the template accepts
    stops             learns its stop tokens
    probe_delimiters  learns what the template writes around a response
"""
