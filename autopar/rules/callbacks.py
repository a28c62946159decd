"""Calls to the host, which see whole tensors."""

from autopar.rules.factors import whole
from autopar.rules.registry import rule

rule("debug_callback", "debug_print", "io_callback", "pure_callback")(whole)
