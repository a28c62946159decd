import autopar as ap
from support.rule_truth import Example, floats

EXAMPLES = [Example("add_n", lambda *xs: ap.add_n(xs), floats(4, 5), floats(4, 5), floats(4, 5))]
