"""What becomes of each request field of OpenAI, Anthropic, vLLM, SGLang and llama.cpp.

A field works in the dialects whose body declares it. In any other it is refused by name, unless it is harmless or its
value asks for nothing. docs/fields.md is written from this table.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from preheat.api.body import invalid


class Row(NamedTuple):
    names: str
    note: str
    neutral: tuple[Any, ...] = ()
    """The values that ask for nothing, beside null, false, 0, and an empty string or list."""
    is_zero_neutral: bool = True
    """Whether zero asks for nothing.

    This covers false too, and the negative numbers that turn things off in llama.cpp.
    """


def _default(names: str, note: str, *values: Any) -> Row:
    """A field whose neutral value is not zero."""
    return Row(names, note, values, is_zero_neutral=False)


_SAMPLING = "[Sampling](sampling.md)"
_STRUCTURE = "[Structured output](tools.md#structured-output)"
_REASONING = "[Reasoning](tools.md#reasoning)"
_REQUEST = "[Request fields](api.md#request-fields)"
_COMPLETIONS = "[Completions](dialects.md#completions)"
_RESPONSES = "[Responses](dialects.md#responses)"
_MESSAGES = "[Messages](dialects.md#messages)"
_CACHE = "[The cache](cache.md)"

WORKING = (
    Row("model stream user safety_identifier", _REQUEST),
    Row("stop stop_sequences stopping_strings stop_token_ids min_tokens ignore_eos ban_eos_token", _REQUEST),
    Row("include_stop_str_in_output no_stop_trim skip_special_tokens truncate_prompt_tokens truncation_side", _REQUEST),
    Row("max_tokens max_completion_tokens max_output_tokens n_predict max_new_tokens", _REQUEST),
    Row("n n_cmpl", _REQUEST, (1,)),
    Row("logprobs return_token_ids return_prompt_token_ids return_tokens return_tokens_as_token_ids", _REQUEST),
    Row("top_logprobs", _REQUEST),
    Row("messages", _REQUEST),
    Row("continue_final_message", _REQUEST),
    _default("add_generation_prompt", _REQUEST, True),
    Row("chat_template_kwargs", _REQUEST, ({},)),
    Row("temperature top_k top_p min_p top_a top_n_sigma nsigma typical_p typical tfs tfs_z seed", _SAMPLING),
    Row("presence_penalty frequency_penalty repetition_penalty repeat_penalty repeat_last_n", _SAMPLING),
    Row("dry_multiplier dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers", _SAMPLING),
    Row("dynatemp_range dynatemp_exponent xtc_probability xtc_threshold samplers", _SAMPLING),
    Row("mirostat mirostat_tau mirostat_eta", _SAMPLING + ". Mirostat 1 is refused"),
    Row("logit_bias custom_token_bans allowed_token_ids bad_words banned_strings", "[Bans](sampling.md#bans)"),
    Row("response_format structured_outputs json_schema guided_json regex guided_regex guided_choice", _STRUCTURE),
    Row("grammar guided_grammar grammar_string ebnf", _STRUCTURE),
    Row("tools tool_choice", "[Tool calls](tools.md#tool-calls)", ("auto", "none")),
    Row("functions function_call", "[Tool calls](tools.md#tool-calls)", ("auto", "none")),
    _default("parallel_tool_calls", "[Tool calls](tools.md#tool-calls)", True),
    Row("thinking_budget thinking_token_budget thinking_budget_tokens", _REASONING),
    Row("reasoning_budget reasoning_budget_tokens", _REASONING),
    Row("reasoning_effort enable_thinking thinking", _REASONING),
    Row("reasoning", _REASONING),
    Row("include_reasoning separate_reasoning reasoning_format", _REASONING),
    Row("cache_salt extra_key cache_prompt prompt_cache_retention", _CACHE),
    Row("cache_control", "[Pins](cache.md#pins)"),
    Row("prompt echo add_special_tokens prompt_logprobs n_probs post_sampling_probs", _COMPLETIONS),
    Row("best_of", _COMPLETIONS + ". A value above `n` is refused", (1,)),
    Row("input instructions previous_response_id text", _RESPONSES),
    Row("system output_config output_format", _MESSAGES),
)

HARMLESS = (
    Row("store metadata include prediction stream_options prompt_cache_options", "Used where a dialect has them"),
    Row("service_tier prompt_cache_key", "There is one tier, and the cache needs no key"),
    Row("max_tool_calls", "It counts built-in tools, and there are none"),
    Row("truncation context_management n_keep n_discard", "A prompt past the context gets a 400"),
    Row("verbosity speed inference_geo diagnostics", "Hints for a vendor's own models"),
    Row("priority id_slot n_cache_reuse backend_sampling t_max_prompt_ms", "The server schedules and caches by itself"),
    Row("request_id rid session_id custom_labels", "The server names each request, in `x-request-id`"),
    Row("stream_interval stream_reasoning sse_ping_interval", "They change only how a stream is cut up"),
    Row("verbose timings_per_token return_progress return_meta_info", "Another server's statistics"),
    Row("return_cached_tokens_details return_spec_tokens_details", "The receipt and `cache_report` always come"),
    Row("routed_dp_rank data_parallel_rank disagg_prefill_dp_rank disagg_local_prefill", "Hints from a router"),
    Row("bootstrap_host bootstrap_port bootstrap_room", "Hints from a router"),
    Row("mm_processor_kwargs media_io_kwargs images_config video_config", "For images, audio and video"),
    Row("max_dynamic_patch min_dynamic_patch use_audio_in_video", "For images, audio and video"),
    Row("return_token_offsets return_mm_kwargs", "vLLM ignores them too when it generates"),
    Row("spaces_between_special_tokens preserved_tokens", "Tokens are written as they are spelled"),
    Row("guided_decoding_backend grammar_type chat_format chat_parser", "They choose parts of another server"),
    Row("length_penalty early_stopping adaptive_decay grammar_triggers", "They tune a feature that is refused"),
    Row("routed_experts_prompt_start routed_experts_start_len", "They tune a feature that is refused"),
    Row("sampling_logprobs_mode return_flat_raw_top_logprobs_b64", "They tune a feature that is refused"),
    Row("reasoning_control reasoning_budget_start_tag reasoning_budget_end_tags", "The tags are the model's own"),
)

_NO_SAMPLER = "There is no such sampler"
_NO_PLUG_INS = "The server runs no plug-ins"
_NOT_RETURNED = "A reply cannot hold this"
_OWN_WHITESPACE = "JSON may always have a little whitespace. Use a grammar to control it"

REFUSED = (
    Row("use_beam_search penalty_alpha no_repeat_ngram_size negative_prompt adaptive_target", _NO_SAMPLER),
    Row("num_beams min_keep encoder_repetition_penalty guidance_scale", _NO_SAMPLER, (1,)),
    _default("do_sample", "Use a `temperature` of 0", True),
    Row("watermark watermarking", "The server writes no watermark", ({}, {"enabled": False})),
    Row("stop_regex repetition_detection n_indent t_max_predict_ms", "Use `stop` or `max_tokens`", ({},)),
    Row("reasoning_budget_message", "A spent budget only closes the reasoning"),
    Row("grammar_lazy structural_tag structured_outputs.structural_tag", "Use `tools`, or a grammar"),
    Row("guided_whitespace_pattern structured_outputs.whitespace_pattern", _OWN_WHITESPACE),
    Row("structured_outputs.disable_any_whitespace", _OWN_WHITESPACE),
    Row("structured_outputs.disable_additional_properties", "Set `additionalProperties` in the schema"),
    _default("parse_tool_calls", "Calls are always parsed. Use `/v1/completions` for the raw text", True),
    Row("chat_template generation_prompt task", "The template is the server's, set with `--chat-template`"),
    Row("documents", "Put them in a message, or in `chat_template_kwargs` if the template reads them"),
    Row("input_ids prompt_embeds", "Send token ids as the `prompt` of `/v1/completions`"),
    Row("suffix", "The server does not fill in the middle"),
    Row("lora lora_path", "The server loads no adapters"),
    Row("logits_processors custom_logit_processor custom_params vllm_xargs", _NO_PLUG_INS, ({},)),
    Row("kv_transfer_params ec_transfer_params", "The server does its own prefill", ({},)),
    Row("session_params previous_input_messages conversation", "Send the whole conversation", ({},)),
    Row("logprob_token_ids return_hidden_states return_routed_experts return_sampling_mask", _NOT_RETURNED),
    Row("return_prompt_text response_fields enable_response_messages", _NOT_RETURNED),
    Row("return_input_ids_in_sglext return_output_ids_in_sglext return_flat_raw_output_top_logprobs", _NOT_RETURNED),
    Row("modalities audio", "The model writes only text", (["text"],)),
    Row("web_search_options mcp_servers container moderation", "The server runs no tools or other models"),
    Row("background", "A response is written while the client waits"),
)

_ROWS = {name: row for row in (*WORKING, *REFUSED) for name in row.names.split()}
_REFUSED_NAMES = {name for row in REFUSED for name in row.names.split()}


def refuse_unsupported(fields: Mapping[str, Any], declared: Collection[str]) -> None:
    """A reply that ignored such a field would mislead the caller."""
    for name, value in fields.items():
        if name == "structured_outputs" and isinstance(value, dict):
            refuse_unsupported({f"{name}.{key}": inner for key, inner in value.items()}, ())
        if name in declared or (row := _ROWS.get(name)) is None or _is_neutral(value, row):
            continue
        if name in _REFUSED_NAMES:
            raise invalid([name], f"is not supported. {row.note}")
        raise invalid([name], "is not supported on this route")


def _is_neutral(value: Any, row: Row) -> bool:
    if value in (None, "", [], *row.neutral):
        return True
    return row.is_zero_neutral and isinstance(value, int | float) and value <= 0
