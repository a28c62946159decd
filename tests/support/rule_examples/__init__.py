"""Each file lists EXAMPLES of one family of primitives, for support.rule_truth."""
