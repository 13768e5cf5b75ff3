"""Random records and conditions, each condition with a plain Python function that computes the same."""

import operator

# Floats are multiples of a quarter, so that they are the same in 32 and in 64 bits.
VALUES = {
    "count": [-7, -1, 0, 1, 2, 3, 10],
    "score": [-1.5, 0.0, 0.25, 2.0, 3.75],
    "language": ["en", "zh", "en-GB", "中文", "it's"],
    "is_clean": [True, False],
}
COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: a / b if b else None,
    "//": lambda a, b: a // b if b else None,
    "%": lambda a, b: a % b if b else None,
}
METHODS = {"startswith": str.startswith, "endswith": str.endswith, "contains": operator.contains}


def random_columns(random):
    """One record's columns. A fifth of the values are null."""
    return {name: None if random.random() < 0.2 else random.choice(values) for name, values in VALUES.items()}


def random_condition(random, depth=2):
    """Its text, and a function of a record's columns and `num_tokens` that gives True, False or None."""
    kind = random.choice(["and", "or", "not"] * depth + ["number", "text", "in", "null", "method", "flag"])
    if kind in ("and", "or"):
        (a, first), (b, second) = (random_condition(random, depth - 1) for _ in range(2))
        decisive = kind == "or"

        def combined(record):
            values = [first(record), second(record)]
            return decisive if decisive in values else None if None in values else not decisive

        return f"({a} {kind} {b})", combined
    if kind == "not":
        text, inner = random_condition(random, depth - 1)
        return f"(not {text})", unless_null(operator.not_, inner)
    if kind == "flag":
        return column("is_clean")
    if kind == "method":
        method, pattern = random.choice(list(METHODS)), random.choice(["en", "h", "文", "'", "."])
        function = unless_null(METHODS[method], column("language")[1], literal(pattern)[1])
        return f"language.{method}({pattern!r})", function
    if kind == "null":
        name, negated = random.choice(list(VALUES)), random.random() < 0.5
        return f"{name} is {'not ' * negated}None", lambda record: (record[name] is None) != negated
    if kind == "in":
        return random_membership(random)
    if kind == "text":
        (a, first), (b, second) = column("language"), literal(random.choice(VALUES["language"]))
    else:
        (a, first), (b, second) = random_number(random), literal(random.choice([-1, 0, 0.25, 2, 3, 5]))
    sign = random.choice(list(COMPARISONS))
    return f"{a} {sign} {b}", unless_null(COMPARISONS[sign], first, second)


def random_membership(random):
    name, negated = random.choice(list(VALUES)), random.random() < 0.5
    listed = random.sample([*VALUES[name], None], random.randint(1, 3))

    def member(record):
        is_found = record[name] in listed
        is_unknown = record[name] is None or (None in listed and not is_found)
        return None if is_unknown else is_found != negated

    return f"{name} {'not ' * negated}in {listed!r}", member


def random_number(random):
    a, first = column(random.choice(["count", "score", "num_tokens"]))
    if random.random() < 0.5:
        return a, first
    b, second = random.choice([column("count"), column("score"), literal(2), literal(-4), literal(0.5)])
    sign = random.choice(list(ARITHMETIC))
    return f"{a} {sign} {b}", unless_null(ARITHMETIC[sign], first, second)


def column(name):
    return name, operator.itemgetter(name)


def literal(value):
    return repr(value), lambda _: value


def unless_null(function, *operands):
    def result(record):
        values = [operand(record) for operand in operands]
        return None if None in values else function(*values)

    return result
