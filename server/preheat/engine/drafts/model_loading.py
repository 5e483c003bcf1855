"""Brings the draft model up beside its target. It gets no check against plain torch, since it cannot change a reply."""

from dataclasses import dataclass, replace

from preheat.cache.prefix_cache import PrefixCache
from preheat.engine.budget import PrefillBudget
from preheat.engine.drafts.costs import StepCosts
from preheat.engine.drafts.draft_model import DraftModel
from preheat.engine.drafts.model_cache import DraftCache
from preheat.engine.drafts.model_costs import PassCosts
from preheat.engine.drafts.model_runner import DraftRunner
from preheat.engine.messages import WorkerConfig
from preheat.engine.runner import Runner
from preheat_model.decoder import Decoder


def config_of_draft_model(config: WorkerConfig, *, is_tuned: bool) -> WorkerConfig:
    """The config that would serve the draft model by itself. `is_tuned` says whether the target has tuned kernels.

    Those are quicker with int8, which changes few guesses. At 4 bits a small model loses about as much in wrong
    guesses as it gains in speed. Weights that are stored smaller stay as they are.
    """
    assert config.draft_model
    return replace(
        config,
        checkpoint=config.draft_model.checkpoint,
        model=config.draft_model.model,
        draft_model=None,
        plain_torch=not is_tuned,
        quantize="int8" if is_tuned else config.quantize,
    )


@dataclass
class LoadedDraftModel:
    decoder: Decoder
    key: bytes
    target: WorkerConfig

    def run_costliest(self) -> None:
        self._allocate(1, self.target.max_context)
        self.decoder.run_costliest()

    def start(self, target_runner: Runner, num_pages: int, max_context: int) -> DraftRunner:
        """Its pool has as many pages as the target's."""
        self._allocate(num_pages, max_context)
        runner = DraftRunner(self.decoder, target_runner, self.target.model.vocab_size)
        runner.warm_up()
        return runner

    def assemble(self, runner: DraftRunner, cache: PrefixCache, step_costs: StepCosts) -> DraftModel:
        assert self.target.draft_model
        spec = self.decoder.spec
        kv = DraftCache(cache, PrefillBudget(spec.attention_break_even), runner.copy_pages)
        costs = PassCosts(step_costs, prior_share=spec.active_parameters / self.target.model.active_parameters)
        return DraftModel(runner, kv, costs, uses_idle_time=self.target.draft_model.uses_idle_time)

    def _allocate(self, num_pages: int, max_context: int) -> None:
        self.decoder.backend.allocate(num_pages, min(max_context, self.decoder.spec.max_context))
