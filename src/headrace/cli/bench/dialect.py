"""The flags of `vllm bench serve` and `benchmark_serving.py`, from 0.6 to 0.36, that `bench` does not honour."""

from headrace.cli.flags.names import Dialect
from headrace.settings.foreign import Takes, always_on, ignored, refused

NOTHING = Takes.NOTHING
ONE = Takes.ONE
SEVERAL = Takes.SEVERAL

VLLM_BENCH_FLAGS = {
    **always_on("custom_skip_chat_template skip_chat_template"),
    **ignored(NOTHING, "no_stream plot_dataset_stats plot_timeline profile skip_tokenizer_init trust_remote_code"),
    **ignored(ONE, "request_id_prefix timeline_itl_thresholds tokenizer_mode"),
    # These only tune a data set, a back end or a pace that is itself refused.
    **ignored(NOTHING, "custom_ensure_client_side_data no_reranker"),
    **ignored(ONE, """
        asr_max_audio_len_sec asr_min_audio_len_sec bfcl_categories blazedit_max_distance blazedit_min_distance
        hf_name hf_output_len hf_split hf_subset lora_assignment ramp_up_end_rps ramp_up_start_rps
        random_mm_base_items_per_request random_mm_bucket_config random_mm_limit_mm_per_prompt
        random_mm_num_mm_items_range_ratio random_mm_video_encode_fps sonnet_input_len sonnet_output_len
        sonnet_prefix_len spec_bench_category spec_bench_output_len speed_bench_category speed_bench_dataset_subset
        speed_bench_output_len timed_trace_chunk_hash_size timed_trace_label_hash_ids timed_trace_label_input_length
        timed_trace_label_output_length timed_trace_label_timestamp timed_trace_sec_multiplier
    """),
    # These would shape the load.
    "best_of": refused(ONE, "a streamed request has one candidate", 1),
    "chat_template_kwargs": refused(ONE, "the server applies the template: put them in --extra-body"),
    "enable_multimodal_chat": refused(NOTHING, "only text is sent"),
    "lora_modules": refused(SEVERAL, "name one adapter with --model"),
    "probe_request_rate": refused(ONE, "run a second `headrace bench` beside this one", 0),
    "ramp_up_strategy": refused(ONE, "give --request-rate several rates, as in 1,2,4"),
    "self_timed": refused(NOTHING, "traces are not replayed"),
    "use_beam_search": refused(NOTHING, "a streamed request has one candidate"),
}  # fmt: skip

_HONOURED = """
    append_result backend base_url burstiness custom_output_len dataset_name dataset_path disable_shuffle disable_tqdm
    endpoint extra_body frequency_penalty goodput header help host ignore_eos input_len insecure label logprobs
    max_concurrency metadata metric_percentiles min_p model no_oversample num_prompts num_warmups output_len
    percentile_metrics port prefix_repetition_num_prefixes prefix_repetition_output_len prefix_repetition_prefix_len
    prefix_repetition_suffix_len presence_penalty random_batch_size random_input_len random_output_len
    random_prefix_len random_range_ratio ready_check_timeout_sec repetition_penalty request_rate result_dir
    result_filename save_detailed save_result seed served_model_name sharegpt_output_len temperature tokenizer top_k
    top_p
"""
_RETIRED = "best_of custom_skip_chat_template endpoint_type sonnet_input_len sonnet_output_len sonnet_prefix_len"

BENCH_DIALECT = Dialect(
    aliases={"--dataset": "--dataset-path", "--endpoint-type": "--backend"},
    current={*_HONOURED.split(), *VLLM_BENCH_FLAGS},
    retired=_RETIRED.split(),
)
