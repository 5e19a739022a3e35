"""For `tevent.watch`: which parameters are trained, and which layers are in training mode."""

from __future__ import annotations

from collections.abc import Mapping

from tevent._session.listener import Listener
from tevent._session.session import Session
from tevent.adapter._parameter_collections import is_buffer


class ModelStates(Listener):
    """Stores the states as the step ends, since its mode may be open until then.

    Args:
        session: The hook's session.

    Example:
        >>> import tevent
        >>> with tevent.Hook("runs/states") as hook:
        ...     states = hook.session.listen(ModelStates(hook.session))
        ...     hook.begin_step()
        ...     states.called({"fc": True}, {"Net_fc.weight": False}, with_gradients=True)
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._flags: dict[tuple[str, str], bool] = {}

    def called(
        self, layers: Mapping[str, bool], parameters: Mapping[str, bool], with_gradients: bool
    ) -> None:
        """A model is about to run, in a step that wants parameters.

        Args:
            layers: By name, whether each is in training mode.
            parameters: By name, whether each is trained.
            with_gradients: Whether a backward pass can follow. Such a call outweighs the others.
        """
        flags = {("training", name): flag for name, flag in layers.items()}
        flags |= {("trainable", n): flag for n, flag in parameters.items() if not is_buffer(n)}
        self._flags = self._flags | flags if with_gradients else flags | self._flags

    def any_step_ending(self) -> None:
        flags, self._flags = self._flags, {}
        for (state, name), flag in flags.items():
            self._session.record_state(f"{state}/{name}", flag, name)
