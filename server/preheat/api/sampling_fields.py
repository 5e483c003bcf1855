"""The sampling settings, which every dialect takes, under the names that OpenAI and other servers give them."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from preheat.api.body import Json, WireModel, aliases
from preheat_model.sampling.params import DEFAULT_ORDER, PENALTY_STAGES, Dry, Stage

_CUTOFF_UNIT = 1e-4
_PASSED_ON = (
    "temperature", "top_k", "top_p", "min_p", "top_a", "top_n_sigma", "tfs", "typical_p", "smoothing_factor",
    "smoothing_curve", "xtc_probability", "xtc_threshold", "dynatemp_range", "dynatemp_exponent", "presence_penalty",
    "frequency_penalty", "repetition_penalty", "seed",
)  # fmt: skip
_SPELLINGS: dict[Stage, tuple[str | int, ...]] = {
    "penalties": ("repetition_penalty", "presence_penalty", "frequency_penalty", 6),
    "dry": (7,),
    "temperature": ("temp", "dynamic_temperature", 5),
    "top_n_sigma": ("top_nsigma", 9),
    "top_k": ("top_p_top_k", 0),
    "top_p": ("top_p_top_k", "nucleus", 0),
    "top_a": (1,),
    "min_p": (2,),
    "tfs": ("tfs_z", 3),
    "eta_cutoff": (10,),
    "epsilon_cutoff": (11,),
    "typical_p": ("typ_p", "typical", 4),
    "quadratic": ("quadratic_sampling", 12),
    "xtc": (13,),
    "mirostat": (),
}
_ABSENT_STAGES = ("no_repeat_ngram", "encoder_repetition_penalty", "adaptive_p", "infill", 8)
_LLAMA_CPP_STAGES = {"penalties", "dry", "top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc", "temperature"}


def _as_list(value: Any) -> Any:
    """SillyTavern sends some lists as JSON text, and others with commas."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value if value.lstrip().startswith("[") else "")
    except (ValueError, RecursionError):
        return [item for item in value.split(",") if item]


def _as_stages(names: Any) -> Any:
    if isinstance(names, str):
        names = names.split(";")
    elif not isinstance(names, list):
        names = [names]
    stages: list[Stage] = []
    for name in names:
        if isinstance(name, str):
            name = name.strip().lower().replace("-", "_")
        meant = [stage for stage, spellings in _SPELLINGS.items() if name == stage or name in spellings]
        if not meant and name not in _ABSENT_STAGES:
            raise ValueError(f"there is no sampler {str(name)[:40]!r}. They are: {', '.join(DEFAULT_ORDER)}")
        stages += (stage for stage in meant if stage not in stages)
    return stages


def _as_biases(biases: Any) -> Any:
    """llama.cpp takes pairs, and `false` for a ban."""
    if isinstance(biases, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in biases):
        biases = {str(token_id): bias for token_id, bias in biases}
    if isinstance(biases, dict):
        return {token_id: None if bias is False else bias or 0 for token_id, bias in biases.items()}
    return biases


Share = Annotated[float, Field(ge=0, le=1)]
Heat = Annotated[float, Field(ge=0, le=10)]
Cutoff = Annotated[float, Field(ge=0, le=1 / _CUTOFF_UNIT, description="In units of 1e-4.")]
Limit = Annotated[int, Field(ge=1, le=64)]
Order = Annotated[list[Stage], BeforeValidator(_as_stages, json_schema_input_type=list[str | int])]
TokenIds = Annotated[list[int], Field(max_length=4096, fail_fast=True), BeforeValidator(_as_list)]
Breakers = Annotated[
    list[Annotated[str, Field(max_length=256)]], Field(max_length=64, fail_fast=True), BeforeValidator(_as_list)
]
Phrases = Annotated[
    list[Annotated[str, Field(max_length=128)]],
    Field(max_length=1024, fail_fast=True),
    BeforeValidator(lambda phrases: [phrases] if isinstance(phrases, str) else phrases),
]
Biases = Annotated[
    dict[int, Annotated[float, Field(ge=-100, le=100)] | None],
    Field(max_length=4096, fail_fast=True),
    BeforeValidator(_as_biases),
]


class SamplingFields(WireModel):
    """A field that is left out keeps the checkpoint's default."""

    repetition_penalty: float | None = Field(
        None, gt=0, le=100, validation_alias=aliases("repetition_penalty repeat_penalty rep_pen")
    )
    repetition_penalty_range: int | None = Field(
        None, validation_alias=aliases("repetition_penalty_range rep_pen_range")
    )
    repeat_last_n: int = -1
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)

    dry_multiplier: float = Field(0, ge=0, le=100)
    dry_base: float = Field(1.75, ge=0, le=100)
    dry_allowed_length: int = Field(2, ge=0, le=63)
    dry_sequence_breakers: Breakers = ["\n", ":", '"', "*"]
    dry_range: int = Field(0, validation_alias=aliases("dry_range dry_penalty_last_n"))
    dry_max_ngram: Limit | None = None
    dry_max_occurrences: Limit = 8
    dry_early_exit_match_len: Limit = 8

    logit_bias: Biases = {}
    custom_token_bans: TokenIds = []
    allowed_token_ids: Annotated[list[int], Field(min_length=1, max_length=1 << 20, fail_fast=True)] | None = None
    bad_words: Phrases = []
    banned_strings: Phrases = []

    temperature: float | None = Field(None, ge=0, le=2)
    dynatemp_range: Heat | None = None
    dynatemp_min: Heat = Field(0, validation_alias=aliases("dynatemp_min dynatemp_low"))
    dynatemp_max: Heat = Field(0, validation_alias=aliases("dynatemp_max dynatemp_high"))
    dynatemp_exponent: float | None = Field(None, ge=0, le=100)
    dynamic_temperature: bool = True

    top_n_sigma: float | None = Field(None, le=100, validation_alias=aliases("top_n_sigma nsigma"))
    top_k: int | None = Field(None, description="Zero or less turns it off.")
    top_p: Share | None = None
    top_a: Share | None = None
    min_p: Share | None = None
    tfs: Share | None = Field(None, validation_alias=aliases("tfs tfs_z"))
    eta_cutoff: Cutoff = 0
    epsilon_cutoff: Cutoff = 0
    typical_p: Share | None = Field(None, validation_alias=aliases("typical_p typical"))
    smoothing_factor: float | None = Field(None, ge=0, le=10)
    smoothing_curve: float | None = Field(None, ge=1, le=10)
    xtc_probability: Share | None = None
    xtc_threshold: Share | None = None
    mirostat: Literal[0, 1, 2] = Field(0, validation_alias=aliases("mirostat mirostat_mode"))
    mirostat_tau: float = Field(5, ge=0, le=100)
    mirostat_eta: float = Field(0.1, ge=0, le=10)

    samplers: Order | None = None
    sampler_priority: Order | None = Field(None, validation_alias=aliases("sampler_priority sampler_order"))
    temperature_last: bool = False
    seed: int | None = None

    @field_validator("mirostat")
    @classmethod
    def _not_version_one(cls, version: int) -> int:
        if version == 1:
            raise ValueError("only Mirostat 2 is supported")
        return version

    @field_validator("seed")
    @classmethod
    def _minus_one_is_random(cls, seed: int) -> int | None:
        return None if seed == -1 else seed

    def sampling_options(self, top_logprobs: int | None) -> Json:
        """The fields of a `ChatRequest` that follow from these."""
        sampling = {name: value for name in _PASSED_ON if (value := getattr(self, name)) is not None} | {
            "logit_bias": {token_id: bias for token_id, bias in self.logit_bias.items() if bias is not None},
            "eta_cutoff": self.eta_cutoff * _CUTOFF_UNIT,
            "epsilon_cutoff": self.epsilon_cutoff * _CUTOFF_UNIT,
            "mirostat_tau": self.mirostat_tau if self.mirostat else None,
            "mirostat_eta": self.mirostat_eta,
            "dry": self._dry(),
            "order": self._order(),
            "top_logprobs": top_logprobs,
        }
        banned = [token_id for token_id, bias in self.logit_bias.items() if bias is None]
        return {
            "sampling": sampling | self._repetition_window() | self._dynamic_temperature(),
            "dry_breakers": [breaker for breaker in self.dry_sequence_breakers if breaker],
            "banned_token_ids": {"logit_bias": banned, "custom_token_bans": self.custom_token_bans},
            "allowed_token_ids": self.allowed_token_ids or (),
            "bad_words": [word for word in self.bad_words if word],
            "banned_strings": [text for text in self.banned_strings if text],
        }

    def _repetition_window(self) -> Json:
        """A window of zero is the whole context, except under llama.cpp's name alone, where it is nothing."""
        if self.repetition_penalty_range is not None:
            return {"repetition_window": max(self.repetition_penalty_range, 0)}
        if self.repeat_last_n:
            return {"repetition_window": max(self.repeat_last_n, 0)}
        return {"repetition_penalty": 1}

    def _dry(self) -> Dry | None:
        if not self.dry_multiplier or self.dry_base < 1:
            return None
        return Dry(
            self.dry_multiplier,
            self.dry_base,
            self.dry_allowed_length,
            window=max(self.dry_range, 0),
            max_length=self.dry_max_ngram or max(12, self.dry_allowed_length + 1),
            max_occurrences=self.dry_max_occurrences,
            early_exit_length=self.dry_early_exit_match_len,
        )

    def _dynamic_temperature(self) -> Json:
        if not self.dynamic_temperature:
            return {"dynatemp_range": 0}
        low, high = sorted((self.dynatemp_min, self.dynatemp_max))
        if self.dynatemp_max:
            return {"temperature": (low + high) / 2, "dynatemp_range": (high - low) / 2}
        return {}

    def _order(self) -> tuple[Stage, ...]:
        if self.samplers is not None:
            listed = self.samplers
        else:
            listed = self.sampler_priority or []
        turned_off = _LLAMA_CPP_STAGES if self.samplers is not None else ()
        others = [stage for stage in DEFAULT_ORDER if stage not in listed and stage not in turned_off]
        order = [stage for stage in others if stage in PENALTY_STAGES] + listed
        order += (stage for stage in others if stage not in PENALTY_STAGES)
        if self.temperature_last:
            order.sort(key=lambda stage: {"temperature": 1, "mirostat": 2}.get(stage, 0))
        return tuple(order)
