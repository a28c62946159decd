"""Checks that the models' configs share."""

from autopar.errors import AutoparError


def check_positive(config: object, *names: str) -> None:
    for name in names:
        if not (value := getattr(config, name)) > 0:
            raise AutoparError(f"{type(config).__name__}.{name} is {value}. Make it positive.")


def check_multiple(config: object, name: str, divisor_name: str) -> None:
    value, divisor = getattr(config, name), getattr(config, divisor_name)
    if value % divisor:
        raise AutoparError(
            f"{type(config).__name__}.{name} is {value}. "
            f"Make it a multiple of {divisor_name}, which is {divisor}."
        )


def check_rate(config: object, name: str) -> None:
    if not 0 <= (value := getattr(config, name)) < 1:
        raise AutoparError(f"{type(config).__name__}.{name} is {value}. Give a rate in [0, 1).")
