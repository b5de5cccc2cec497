"""Lays each step's histories on the devices."""

import numpy as np
from jaxtyping import Bool, Int, Shaped
from typing_extensions import override

from mpvaa_jax.arrays import round_up
from mpvaa_jax.config import Config
from mpvaa_jax.recipes.batches import stack
from mpvaa_jax.recipes.history.histories import TABLES, Histories, build_histories, warn_about_long
from mpvaa_jax.recipes.history.layouts import TOKEN_STEP, HistoryProfile, widen, windows
from mpvaa_jax.recipes.history.packing import Layout, first_fit, layout_sizes, pack
from mpvaa_jax.recipes.history.sampler import Sampler
from mpvaa_jax.recipes.protocol import Feed, Round, Run, Topology, Work, run_here
from mpvaa_jax.views.batch import Batch
from mpvaa_jax.views.cuts import Cuts, next_visits
from mpvaa_jax.views.encoded import EncodedCohort

_SMALLEST_TAIL = 256
"""The fewest tokens in a quarter row."""
_HIDING = 0.25
"""A step hides a code of n training patients with a chance of 0.25 / (0.25 + n)."""
_HIDING_STREAM = 1
"""Keeps those draws apart from the order of an epoch, which has the same seed."""
_Row = tuple[Layout, np.ndarray]
"""A row's shape, and the numbers of the histories in it."""


class HistoryFeed(Feed):
    """Packs the steps of training. Every host plans the whole step, and packs only its own rows.

    Attributes:
        sampler: Draws the training cuts.
        layout: The usual shape of a row.
    """

    def __init__(
        self,
        encoded: EncodedCohort,
        parts: Shaped[np.ndarray, " patients"],
        profile: HistoryProfile,
        config: Config,
        topology: Topology,
    ) -> None:
        self._timeline = encoded
        self._config = config
        self._topology = topology
        self._following = next_visits(encoded.cohort) if config.model.predicts_next_visit else None
        self.sampler = Sampler(encoded, parts == "train", config)
        self._validation = Sampler(encoded, parts == "validation", config)
        self.patients = self.sampler.patients
        self._validation_windows = list(windows(encoded, self._validation.cuts))
        self.validation_parts = len(self._validation_windows)
        self.validation_patients = self._validation.patients
        self.epoch_steps = self.sampler.steps

        step_tokens = 1.2 * min(config.train.batch_size, self.sampler.size) * profile.mean_tokens
        wanted_tokens = min(config.runtime.row_tokens, step_tokens)
        row_tokens = round_up(max(wanted_tokens, profile.most_tokens), TOKEN_STEP)
        self.layout = profile.layout(row_tokens)
        self._rows_at_once = topology.hosts * topology.devices * config.runtime.rows_per_device
        # On one device a step's last, partly filled row is cut into quarters, which pads less.
        self._quarter_layout: Layout | None = None
        if self._rows_at_once == 1 and step_tokens > row_tokens >= 4 * _SMALLEST_TAIL:
            self._quarter_layout = profile.layout(round_up(row_tokens / 4, TOKEN_STEP), room=0)

    @override
    def training_work(self, step: int, phase_step: int, run: Run = run_here) -> Work:
        return self.work(self.sampler.step(phase_step), self._hidden_codes(step))

    @override
    def validation_work(self, part: int, run: Run = run_here) -> Work:
        return self.work(self._validation.cuts[self._validation_windows[part]])

    @override
    def warn_about_left_out(self) -> None:
        warn_about_long(self._timeline, self.sampler.cuts)

    @override
    def unknown_codes(self) -> int:
        return len(self._timeline.unknown)

    @override
    def row_shape(self) -> dict[str, int]:
        return self.layout._asdict()

    @override
    def filled_share(self, batch: Batch) -> tuple[int, int]:
        return int(np.count_nonzero(batch.slot < batch.mask.shape[-1])), batch.slot.size

    def work(self, cuts: Cuts, hidden: Bool[np.ndarray, " codes"] | None = None) -> Work:
        """Packs some histories as one step."""
        graphs = self._config.graph.scope == "patient"
        histories = build_histories(self._timeline, cuts, graphs=graphs, following=self._following, hidden=hidden)
        rows = self._plan_rows(layout_sizes(histories))
        rounds = [self._pack_round(histories, rows, first) for first in range(0, len(rows), self._rows_at_once)]
        tokens = int(histories.sizes[:, TABLES.index("tokens")].sum())
        with_next_visit = np.count_nonzero(histories.sizes[:, TABLES.index("targets")])
        return Work(rounds, {"reconstruction": tokens, "next_visit": with_next_visit, "edges": len(rows)}, tokens)

    def _hidden_codes(self, step: int) -> Bool[np.ndarray, " codes"] | None:
        """Draws the codes that a step reads as the unknown code, which is how that code is trained.

        Rare codes are hidden most often, since the codes that a model has never seen are rare ones too.
        None is hidden where codes have no vector of their own, as in the paper.
        """
        if not self._config.model.code_vectors:
            return None
        patients = np.array(self._timeline.vocabulary.patients)
        rng = np.random.default_rng([self._config.seed, step, _HIDING_STREAM])
        return rng.random(len(patients)) < _HIDING / (_HIDING + patients)

    def _plan_rows(self, sizes: Int[np.ndarray, "histories limits"]) -> list[_Row]:
        layout = widen(self.layout, sizes)
        rows = [(layout, members) for members in first_fit(sizes, layout)]
        _, last_members = rows[-1]
        quarter = self._quarter_layout
        if quarter and (sizes[last_members] <= np.array(quarter)).all():
            quarters = first_fit(sizes[last_members], quarter)
            if len(quarters) < 4:
                rows[-1:] = [(quarter, last_members[places]) for places in quarters]
        return rows

    def _pack_round(self, histories: Histories, rows: list[_Row], first_row: int) -> Round:
        """Packs this host's share of the rows from `first_row` on. Rows past the last are blank."""
        rows_per_device = self._config.runtime.rows_per_device
        rows_per_host = self._topology.devices * rows_per_device
        first_of_host = first_row + self._topology.host * rows_per_host
        numbers = first_of_host + np.arange(rows_per_host).reshape(-1, rows_per_device)
        layout, _ = rows[first_row]
        devices = []
        for device_numbers in numbers:
            members = [rows[number][1] if number < len(rows) else np.zeros(0, int) for number in device_numbers]
            devices.append(stack([pack(histories, chosen, chosen, layout) for chosen in members]))
        return Round(stack(devices), numbers.astype(np.int32))
