"""Temporarily intercepts the calls to one method of one object."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any


@contextmanager
def intercept_method(instance: object, name: str, interceptor: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, a call of `instance.name(...)` becomes `interceptor(original, ...)`.

    Module hooks are not sufficient: torch.compile ignores a hook that is added after it has traced the module.
    """
    previous_attribute = vars(instance).get(name)
    original = getattr(instance, name)
    unbound_function = original.__func__ if getattr(original, "__self__", None) is instance else None
    is_active = True

    def call_method(self: object, /, *args: Any, **kwargs: Any) -> Any:
        if self is not instance and unbound_function:  # a deep copy inherits the wrapper, and must run on itself
            return unbound_function(self, *args, **kwargs)
        return interceptor(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    wrapper = functools.wraps(unbound_function)(call_method) if unbound_function else call_method
    bound_wrapper = MethodType(wrapper, instance)
    setattr(instance, name, bound_wrapper)
    try:
        yield
    finally:
        is_active = False  # a wrapper installed on top of this one still calls it
        if vars(instance).get(name) is bound_wrapper:
            if previous_attribute is None:
                delattr(instance, name)
            else:
                setattr(instance, name, previous_attribute)
