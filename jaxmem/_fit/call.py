"""One call's arguments, in a form that `jax.jit` takes, and the function that takes them so."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxmem._fit import leaves, objects
from jaxmem._fit.step import Step

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    static: set[int | str]
    objects: list[Any] = dataclasses.field(default_factory=list)
    """The Flax NNX objects that were among the arguments."""

    @classmethod
    def raw(cls, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        return cls(args, kwargs, step.static.among(args, kwargs))

    def adapted(self, step: Step) -> "Call":
        donated = step.donated.among(self.args, self.kwargs)
        trees, found = objects.take_apart(self.trees(), [key in donated for key in self._keys()])
        call = self.with_trees(leaves.hide(trees, numbers=step.numbers_are_static))
        return dataclasses.replace(call, objects=found)

    def _keys(self) -> list[int | str]:
        keys: list[int | str] = [*range(len(self.args)), *sorted(self.kwargs)]
        return [key for key in keys if key not in self.static]

    def _argument(self, key: int | str) -> Any:
        return self.args[key] if isinstance(key, int) else self.kwargs[key]

    def trees(self) -> list[Any]:
        """The arguments that are not static, in the order in which `jax.jit` flattens them."""
        return [self._argument(key) for key in self._keys()]

    def with_trees(self, trees: list[Any]) -> "Call":
        new = dict(zip(self._keys(), trees, strict=True))
        args = tuple(new.get(at, arg) for at, arg in enumerate(self.args))
        kwargs = {name: new.get(name, arg) for name, arg in self.kwargs.items()}
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def map(self, function: Callable[[Any], Any]) -> "Call":
        return self.with_trees(jax.tree.map(function, self.trees()))

    def dynamic(self) -> Arguments:
        """What a compiled function is called with."""
        if not self.static:
            return self.args, self.kwargs
        args = tuple(arg for at, arg in enumerate(self.args) if at not in self.static)
        return args, {name: arg for name, arg in self.kwargs.items() if name not in self.static}

    def static_key(self) -> Hashable:
        given = ((key, self._argument(key)) for key in self.static)
        try:
            return frozenset((key, type(value), value) for key, value in given)
        except TypeError as error:
            raise ValueError(f"A static argument must be hashable: {error}") from None


def adapted_function(step: Step) -> Callable[..., Any]:
    """The step as a function of an adapted call."""

    @functools.wraps(step.fun, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        call = Call.raw(step, args, kwargs)
        rebuilt = objects.Rebuilt(leaves.reveal(call.trees()))
        call = call.with_trees(rebuilt.trees)
        results = rebuilt.with_updates(step.fun(*call.args, **call.kwargs))
        return leaves.hide(results, numbers=step.numbers_are_static)

    return function


def leaf_key(leaf: Any) -> Hashable:
    """Equal for two arguments that one compiled program can take."""
    aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    sharding = getattr(leaf, "sharding", None)
    place: Hashable = None
    if isinstance(sharding, NamedSharding):
        spec = list(sharding.spec.partitions)
        while spec and spec[-1] is None:
            spec.pop()
        pending = sharding.spec.unreduced, sharding.spec.reduced
        place = sharding.mesh, tuple(spec), pending, sharding.memory_kind
    elif sharding is not None and sharding != _default_sharding():
        place = sharding
    return aval.shape, aval.dtype, aval.weak_type, isinstance(leaf, jax.Ref), place


def _default_sharding() -> Any:
    return jax.sharding.make_single_device_sharding(jax.local_devices()[0])
