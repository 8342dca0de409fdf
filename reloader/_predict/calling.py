"""How a model takes a batch: as it is, as keywords, or through a LightningModule's `predict_step`."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from reloader._adapting import replaced
from reloader._loaders import closure_of
from reloader._ranks import is_fully_sharded
from reloader._signatures import get_signature

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_GIVEN_WHOLE = (
    "predict has passed the batch as one argument, since no key has the name of the model's first parameter. For "
    "keywords, pass step=lambda model, batch: model(**batch)."
)


def wrappers_and_module(model: Any) -> list[Any]:
    """`model`, and what DDP, FSDP or `torch.compile` has wrapped in it, outermost first."""
    found = [model]
    while isinstance(found[-1], torch.nn.Module):
        children = found[-1]._modules
        names = ["_orig_mod", "_fsdp_wrapped_module"]
        if isinstance(found[-1], DistributedDataParallel):
            names.append("module")
        inner = next((children[name] for name in names if name in children), None)
        if inner is None:
            break
        found.append(inner)
    return found


def owner_of(model: Any) -> Any:
    """The object behind a partial or a method, such as `model.encode`."""
    called = model.func if isinstance(model, functools.partial) else model
    return getattr(called, "__self__", called)


def modules_in(model: Any) -> list[torch.nn.Module]:
    """`model`, or the modules that a method, a partial or a function holds or names."""
    held = [owner_of(model)]
    if isinstance(model, functools.partial):
        held += [*model.args, *model.keywords.values()]
    elif isinstance(model, types.FunctionType):
        held += [*closure_of(model).values(), *map(model.__globals__.get, model.__code__.co_names)]
    return [each for each in held if isinstance(each, torch.nn.Module)]


def _parameters(function: Any) -> list[inspect.Parameter]:
    try:
        return list(get_signature(function).parameters.values())
    except (TypeError, ValueError):  # written in C, or scripted
        return []


def _options_of_parts(model: Any) -> list[str]:
    """The optional parameters of the modules inside `model`. Without its mask, one would be wrong and not raise."""
    parts = {type(part): part for module in modules_in(model) for part in module.modules()}
    parameters = [each for part in parts.values() for each in _parameters(part.forward)]
    return [each.name for each in parameters if each.kind in _NAMED and each.default is not each.empty]


def _only_adds_keywords(model: Any) -> bool:
    return isinstance(model, functools.partial) and not model.args


class KeywordCall:
    """Calls a model with a mapping's items as keywords, if its first parameter is among the keys."""

    def __init__(self, model: Any) -> None:
        self._model = model
        inner = wrappers_and_module(model.func if _only_adds_keywords(model) else model)[-1]
        parameters = _parameters(getattr(inner, "forward", inner))
        self._names = [each.name for each in parameters if each.kind in _NAMED]
        if any(each.kind is each.VAR_KEYWORD for each in parameters):
            self._names = list(dict.fromkeys(self._names + _options_of_parts(model)))
        self._first = parameters[0].name if parameters and parameters[0].kind in _NAMED else None

    def _keywords(self, batch: Any) -> list[str]:
        if self._first is None or not isinstance(batch, Mapping) or self._first not in batch:
            return []
        return [name for name in self._names if name in batch]

    def __call__(self, batch: Any) -> Any:
        names = self._keywords(batch)
        if names:
            return self._model(**{name: batch[name] for name in names})
        try:
            return self._model(batch)
        except Exception as error:
            if isinstance(batch, Mapping):
                error.add_note(_GIVEN_WHOLE)
            raise

    def as_code(self, batch: Any) -> str:
        names = self._keywords(batch)
        if names and len(names) == len(batch):
            return "model(**batch)"
        return f"model({', '.join(f'{name}=batch[{name!r}]' for name in names) or 'batch'})"


class LightningCall:
    """Runs a LightningModule's hooks and `predict_step`, through its wrappers as a Trainer does."""

    def __init__(self, layers: list[Any], several: bool) -> None:
        self.module = layers[-1]
        self._several = several
        self._is_numbered = len(get_signature(self.module.predict_step).parameters) > 1
        self._step: Callable[..., Any] = self.module.predict_step
        compiled = next((each for each in layers if "_orig_mod" in each._modules), None)
        if compiled is not None:
            self._step = compiled.dynamo_ctx(self._step)
        # It gathers its parameters only in its own `forward`.
        self._sharding_wrapper = next(filter(is_fully_sharded, layers[:-1]), None)

    @classmethod
    def of(cls, model: Any, several: bool) -> "LightningCall | None":
        layers = wrappers_and_module(model)
        is_lightning = all(hasattr(type(layers[-1]), name) for name in ("predict_step", "on_predict_batch_end"))
        return cls(layers, several) if is_lightning else None

    def hooks(self, *names: str) -> None:
        with torch.no_grad():
            for name in names:
                getattr(self.module, name)()

    def overrides(self, name: str) -> bool:
        """Lightning's own version of some hooks needs a Trainer."""
        hook = getattr(self.module, name, None)
        return hook is not None and not hook.__module__.startswith(("pytorch_lightning.", "lightning."))

    def __call__(
        self, batch: Any, move: Callable[[Any], Any] | torch.device, numbers: tuple[int, int], is_real: bool
    ) -> Any:
        """`numbers` are the batch's and the loader's. If `move` is a device, the module's own hook moves the batch."""
        module = self.module
        batch = module.on_before_batch_transfer(batch, numbers[1])
        batch = move(batch) if callable(move) else module.transfer_batch_to_device(batch, move, numbers[1])
        batch = module.on_after_batch_transfer(batch, numbers[1])
        given = numbers if self._several else numbers[:1]
        if is_real:
            module.on_predict_batch_start(batch, *given)
        output = self._predict_step(batch, *(given if self._is_numbered else ()))
        if is_real:
            module.on_predict_batch_end(output, batch, *given)
        return output

    def _predict_step(self, *args: Any) -> Any:
        if self._sharding_wrapper is None:
            return self._step(*args)
        own_forward = self.module.forward

        def step_as_forward(*given: Any) -> Any:
            with replaced(self.module, "forward", own_forward):
                return self._step(*given)

        with replaced(self.module, "forward", step_as_forward):
            return self._sharding_wrapper(*args)

    def as_code(self, batch: Any) -> str:
        return f"model.predict_step(batch{', 0' * self._is_numbered})"
