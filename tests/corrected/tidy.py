from amounts import AMOUNT


def shift(record):
    return {"tokens": [token + AMOUNT for token in record["tokens"]]}
