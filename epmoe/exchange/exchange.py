"""`Exchange`: checks each call and the order of calls, then hands it to a backend."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import TracebackType
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from epmoe import jit
from epmoe.checks import ID_DTYPES, check_dense, check_flag, check_tensor, dense_input, whole_number
from epmoe.config import FLOAT_DTYPES, MoEConfig, payload_dtype, scales_per_row
from epmoe.errors import ConfigError, InputError
from epmoe.exchange.backend import Backend, ExpertBuffers
from epmoe.exchange.cuda.port import ExpertPort
from epmoe.exchange.exclusion import Members
from epmoe.exchange.local.port import LocalPort
from epmoe.exchange.options import DEFAULT_TIMEOUT, checked_timeout, resolve_device
from epmoe.exchange.results import Dispatched, Pending
from epmoe.exchange.rounds import RoundAgreement, open_agreement
from epmoe.exchange.table import Table
from epmoe.exchange.transports import TRANSPORTS, choose_transport, open_backend, require_agreement
from epmoe.exchange.turn import Turn
from epmoe.exchange.window.team import Team
from epmoe.labels import labelled
from epmoe.placement import map_experts

_FP32 = (torch.float32,)

# What a combine must know of its dispatch: the result, T, whether it had weights, its buffers.
_Round = tuple[Dispatched, int, bool, ExpertBuffers | None]


class Exchange:
    """Moves tokens to the ranks of their experts, and the experts' outputs back.

    All ranks of `group` construct it together, and then make the same sequence of calls.
    """

    def __init__(
        self,
        config: MoEConfig,
        *,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | int | None = None,
        transport: str = "auto",
        timeout: float = DEFAULT_TIMEOUT,
        max_sms: int | None = None,
        profile: bool = False,
    ) -> None:
        # All ranks are to hear of a mistake in these two, so stand-ins serve until they have met.
        self.device, self._timeout = torch.device("cpu"), DEFAULT_TIMEOUT
        with suppress(ConfigError):
            self._timeout = checked_timeout(timeout)
        with suppress(ConfigError, RuntimeError):
            self.device = resolve_device(device)
        self._team = team = self._make_team(group)
        self.group, self.rank, self.world_size = team.group, team.rank, team.size
        self._turn, self._closed = Turn(self.device, self._timeout), False
        self._open: Backend | None = None
        # For layers, of which the ports are made on first use: see port.py.
        self._local: LocalPort | None = None
        self._port: ExpertPort | None = None
        self._agreement: RoundAgreement | None = None
        self._members: Members | None = None
        self._layers = self._exclusions = 0
        self._need = 0  # the rounds to post when the next round is sent
        self._lent: tuple[Table, int] | None = None  # for the next dispatch, with this rank's slots
        self._expert_buffers: dict[int, ExpertBuffers] = {}  # by the number of slots
        self._round: _Round | None = None
        self._dispatcher = 0  # the thread that `_round` was given to
        self._half_done: str | None = None  # why no other call may start
        try:
            # Storage made in inference mode could not be written outside it.
            with team.setting_up(self._timeout), torch.inference_mode(False):
                resolve_device(device)
                checked_timeout(timeout)
                self._set_up(config, transport, max_sms, profile)
        except BaseException:
            self._close(by_exception=True)
            raise

    def _set_up(
        self, config: MoEConfig, transport: str, max_sms: int | None, profile: bool
    ) -> None:
        if not isinstance(config, MoEConfig):
            raise ConfigError(f"config must be a MoEConfig, got {type(config).__name__}")
        if transport not in TRANSPORTS:
            raise ConfigError(f"transport must be one of {TRANSPORTS}, got {transport!r}")
        self._max_sms = None if max_sms is None else whole_number("max_sms", max_sms, 1, 1 << 16)
        check_flag("profile", profile, ConfigError)
        self.config, self._profile, team = config, profile, self._team
        require_agreement(team, config, transport)
        self._local_experts = map_experts(config, team.size).experts_of_rank[team.rank]
        self._load = torch.zeros(config.num_experts, dtype=torch.int64, device=self.device)
        self._connect(transport)

    def _connect(self, transport: str) -> None:
        team = self._team
        self.transport = choose_transport(team, transport)
        # A layer in a world of one needs no window, so there the first dispatch opens it.
        if team.size > 1 or transport != "auto":
            self._open = self._open_backend()
        if team.size > 1:
            self._agreement = open_agreement(team, self.transport, self._timeout)
            self._members = Members(team, self._backend, self._agreement, self._timeout)

    def _make_team(self, group: dist.ProcessGroup | None) -> Team:
        return Team(group, self.device)

    def _open_backend(self) -> Backend:
        options = self._timeout, self._max_sms, self._profile, self._load
        with torch.inference_mode(False), jit.outside_capture(self.device):
            return open_backend(self.transport, self.config, self._team, *options)

    @property
    def local_experts(self) -> list[int]:
        """This rank's experts by the config's placement, in the order of `expert_token_nums`."""
        return list(self._local_experts)

    @property
    def expert_load(self) -> Tensor:
        """int64 [E], on the device: the pairs that this rank has sent to each expert so far."""
        self._require_open()
        return self._load

    @labelled
    def dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None = None,
        *,
        active: Tensor | None = None,
        scales: Tensor | None = None,
        layout: str = "expert",
    ) -> Dispatched:
        """Send each row of x [T, H] to the ranks of its experts, ids [T, K]."""
        with self._turn:
            backend = self._ready_backend()
            self._round = self._dispatch(backend.dispatch, x, ids, weights, active, scales, layout)
            return self._round[0]

    @labelled
    def start_dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None = None,
        *,
        active: Tensor | None = None,
        scales: Tensor | None = None,
        layout: str = "expert",
    ) -> Pending[Dispatched]:
        """The sending half of `dispatch`; `.wait()` is the receiving half."""
        with self._turn:
            backend = self._ready_backend()
            sent = self._dispatch(backend.send_dispatch, x, ids, weights, active, scales, layout)
            self._half_done = "a dispatch is pending: call its wait() first"
        (result, _, _, buffers), exclusions = sent, self._exclusions

        @labelled
        def wait_dispatch() -> Dispatched:
            self._require_no_exclusion_since(exclusions)
            self._backend.receive_dispatch(buffers)
            self._round, self._half_done, self._dispatcher = sent, None, threading.get_ident()
            return result

        return Pending(self._turn, wait_dispatch)

    @labelled
    def combine(
        self,
        y: Tensor,
        dispatched: Dispatched,
        weights: Tensor | None = None,
        *,
        out: Tensor | None = None,
        shared: Tensor | None = None,
    ) -> Tensor:
        """Return the experts' rows y to their tokens and sum them, with `shared` [S, T, H] last."""
        with self._turn:
            backend = self._ready_backend()
            y, out, weights, shared, buffers = self._end_round(y, dispatched, weights, out, shared)
            backend.combine(y, out, weights, shared, buffers)
        return out

    @labelled
    def start_combine(
        self,
        y: Tensor,
        dispatched: Dispatched,
        weights: Tensor | None = None,
        *,
        out: Tensor | None = None,
        shared: Tensor | None = None,
    ) -> Pending[Tensor]:
        """The sending half of `combine`; `.wait()` is the receiving half."""
        with self._turn:
            backend = self._ready_backend()
            y, out, weights, shared, buffers = self._end_round(y, dispatched, weights, out, shared)
            backend.send_combine(y, buffers)
            self._half_done = "a combine is pending: call its wait() first"
        exclusions = self._exclusions

        @labelled
        def wait_combine() -> Tensor:
            self._require_no_exclusion_since(exclusions)
            self._backend.receive_combine(out, weights, shared, buffers)
            self._half_done = None
            return out

        return Pending(self._turn, wait_combine)

    def check(self) -> None:
        """Wait for queued work, and raise what went wrong in it."""
        self._require_open()
        if self._open is not None:
            self._open.check()
        elif self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        if self._local is not None:
            self._local.check()

    def exclude(self, ranks: Iterable[int]) -> list[int]:
        """Go on without `ranks`, as a rule those of a PeerError. All survivors call it.

        Returns all ranks that are excluded by now, the same on each survivor. A rank that is among
        them gets a PeerError. A round that was under way is dropped.
        """
        with self._turn, torch.inference_mode(False):
            self._require_open()
            if self._members is None:
                raise InputError("a world of one has no other rank to exclude")
            self._members.exclude(ranks)
            self._round = self._half_done = self._lent = None
            self._need, self._exclusions = 0, self._exclusions + 1
            return list(self._members.excluded)

    def _require_no_exclusion_since(self, exclusions: int) -> None:
        if exclusions != self._exclusions:
            raise InputError("exclude() has dropped this call's round: dispatch again")

    def raise_if_failed(self) -> None:
        """For integrations: raise a PeerError that is already known, and wait for nothing."""
        if self._open is not None:
            self._open.raise_if_failed()

    def wait_seconds(self) -> list[float] | None:
        """How long this rank has waited for each rank so far; None on the collective transport."""
        if not self._profile:
            raise InputError("waits are timed only in an Exchange made with profile=True")
        self._backend.raise_if_failed()
        return self._backend.wait_seconds()

    def close(self) -> None:
        """Release the window and the buffers. It never waits for a peer's `close`."""
        self._close(by_exception=False)

    def __getstate__(self) -> dict[str, object]:
        if self._open is not None or self.group is not None or self.device.type != "cpu":
            raise InputError(
                "this Exchange cannot be pickled or copied, as its window, its process group and "
                "its kernels belong to this process: make another from its config"
            )
        return vars(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(by_exception=kind is not None)

    def _close(self, by_exception: bool) -> None:
        self._turn.wait()  # a call of another thread may be using the window
        backend, agreement, self._open, self._closed = self._open, self._agreement, None, True
        self._round = self._agreement = self._members = self._port = None
        self._expert_buffers = {}
        self._turn.lock.release()
        try:
            if backend is not None:
                backend.close(by_exception)
            elif self._local is not None and self.device.type == "cuda" and not by_exception:
                torch.cuda.synchronize(self.device)
        finally:
            if agreement is not None:
                agreement.close()

    def _require_open(self) -> None:
        if self._closed:
            raise InputError("this exchange is closed")

    @property
    def _backend(self) -> Backend:
        if self._open is None:
            self._require_open()
            self._open = self._open_backend()
        return self._open

    def _ready_backend(self) -> Backend:
        backend = self._open or self._backend  # the property is too slow for every call
        backend.raise_if_failed()
        if self._half_done:
            raise InputError(self._half_done)
        return backend

    def _drop_round(self) -> None:
        """Before a new round, which overwrites the results of the last dispatch."""
        if self._round is not None and self._dispatcher != threading.get_ident():
            if any(thread.ident == self._dispatcher for thread in threading.enumerate()):
                raise InputError(
                    "another thread has not combined its dispatch, whose results this call would "
                    "overwrite: an exchange serves one round at a time"
                )
        self._round = None

    def _post_need(self) -> None:
        """Only with the round, so that a call that is refused before it leaves no trace."""
        assert self._agreement is not None
        self._agreement.post(self._need)
        self._need = 0

    def _buffers(self, layout: str, slots: int) -> ExpertBuffers | None:
        if layout == "rank":
            return None
        if layout != "expert":
            raise InputError(f"layout must be 'expert' or 'rank', got {layout!r}")
        if slots not in self._expert_buffers:  # on first use: the rank layout is spared gigabytes
            with torch.inference_mode(False):
                self._expert_buffers[slots] = ExpertBuffers.allocate(
                    self.config, self.world_size, slots, self.device
                )
        return self._expert_buffers[slots]

    def _dispatch(
        self,
        send: Callable[..., None],
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        active: Tensor | None,
        scales: Tensor | None,
        layout: str,
    ) -> _Round:
        """Check the arguments, `send` them and describe the result."""
        config, device, backend = self.config, self.device, self._open or self._backend
        table, slots = self._lent or (backend.default_table, len(self._local_experts))
        self._lent = None
        tokens = check_tensor("x", x, "T, H")[0]
        if tokens > config.max_tokens:
            raise InputError(f"x has {tokens} tokens, above max_tokens={config.max_tokens}")
        dtype, pairs = config.dtype, (tokens, config.top_k)
        if scales is not None:
            if not config.quantize:
                raise InputError("scales were given, but the config has quantize=None")
            if config.quantize == "int8" and isinstance(scales, Tensor) and scales.dim() == 1:
                scales = scales[:, None]
            scales = dense_input(
                "scales", scales, "T, scales", (tokens, scales_per_row(config)), _FP32, device
            )
            dtype = payload_dtype(config)
        x = dense_input("x", x, "T, H", (tokens, config.hidden), (dtype,), device)
        ids = dense_input("ids", ids, "T, K", pairs, ID_DTYPES, device)
        if weights is not None:
            weights = dense_input("weights", weights, "T, K", pairs, FLOAT_DTYPES, device)
        if active is not None:
            per_pair = isinstance(active, Tensor) and active.dim() > 1
            axes, shape = ("T, K", pairs) if per_pair else ("T", (tokens,))
            active = dense_input("active", active, axes, shape, (torch.bool,), device)
        buffers = self._buffers(layout, slots)

        self._drop_round()
        backend.table = table
        send(x, ids, weights, active, scales, buffers)
        self._dispatcher = threading.get_ident()
        if self._need:
            self._post_need()
        result = Dispatched()
        result.layout = layout
        if buffers is not None:
            result.expand_x, result.assist_info = buffers.expand_x, buffers.assist_info
            result.expert_token_nums = buffers.expert_token_nums
            result.recv_count = buffers.recv_count
        else:
            views = self._backend.rank_buffers
            result.x, result.ids, result.y = views.x, views.ids, views.y
            result.weights = None if weights is None else views.weights
        if config.quantize:
            result.scales = (buffers or self._backend.rank_buffers).scales
        return result, tokens, weights is not None, buffers

    def _end_round(
        self,
        y: Tensor,
        dispatched: Dispatched,
        weights: Tensor | None,
        out: Tensor | None,
        shared: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, ExpertBuffers | None]:
        """Check a combine's arguments, and use up the dispatch if they pass."""
        config, device = self.config, self.device
        if self._round is None or self._round[0] is not dispatched:
            raise InputError(
                "dispatched is stale: combine takes the result of this exchange's latest "
                "dispatch, once"
            )
        _, tokens, weighted, buffers = self._round
        dtypes = (config.dtype,)
        rows = self._backend.rank_buffers.y if buffers is None else buffers.expand_x
        if y is not rows or y.dtype is not config.dtype:
            y = dense_input("y", y, "rows, H", rows.shape, dtypes, device)
        if weights is not None:
            if buffers is None:
                raise InputError(
                    "in the rank layout y is already weighted: combine takes no weights"
                )
            if config.combine != "exact":
                raise InputError("with combine='reduced', weights go to dispatch, not to combine")
            weights = dense_input("weights", weights, "T, K", (tokens, config.top_k), _FP32, device)
        elif buffers is not None and not weighted:
            raise InputError("no weights were given, to dispatch or (in exact mode) to combine")
        shape = (tokens, config.hidden)
        if shared is not None:
            shared = dense_input("shared", shared, "S, T, H", (None, *shape), dtypes, device)
        if out is None:
            out = torch.empty(tokens, config.hidden, dtype=config.dtype, device=device)
        else:
            check_tensor("out", out, "T, H", shape, dtypes, device)
            check_dense("out", out)

        self._round = None
        return y, out, weights, shared, buffers
