"""Checks that a draft model suits its target, before any weights are fetched."""

from preheat.engine.messages import DraftModelConfig
from preheat.errors import SettingsError
from preheat.startup.settings import Settings
from preheat_model.checkpoint import Checkpoint
from preheat_model.families.registry import read_spec
from preheat_model.text.tokenizer import Tokenizer


def draft_model_config(checkpoint: Checkpoint, settings: Settings) -> DraftModelConfig:
    """`--rope-scaling` is meant for the target model, so the draft model keeps its own context."""
    model = read_spec(checkpoint.read_json("config.json"), served_context=settings.max_context)
    return DraftModelConfig(checkpoint, model, uses_idle_time=not settings.no_preheat)


def require_same_tokens(target: Checkpoint, draft: Checkpoint, settings: Settings) -> None:
    """Every id that both know must spell the same text.

    Control tokens are exempt. The sizes and the versions of one family often add some, or rename spare ones, and that
    costs no more than a wrong guess.
    """
    ours = Tokenizer(target)
    theirs = Tokenizer(draft)
    exempt = {control.token_id for tokenizer in (ours, theirs) for control in tokenizer.controls.values()}
    for token_id in range(min(ours.size, theirs.size)):
        if token_id not in exempt and ours.name_of(token_id) != theirs.name_of(token_id):
            raise SettingsError(
                f"--draft-model: {settings.draft_model} has another tokenizer than {settings.model}. Token {token_id} "
                f"is {theirs.name_of(token_id)!r} there, not {ours.name_of(token_id)!r}. "
                "Use a smaller model of the same family."
            )
