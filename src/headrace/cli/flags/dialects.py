"""How `vllm serve` names its flags, and how much of that `chat` takes."""

from headrace.cli.flags.names import Dialect
from headrace.settings.vllm_settings import VLLM_FLAGS

_ALIASES = {
    "--device-memory-utilization": "--gpu-memory-utilization",
    "-O": "--optimization-level",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-spec-draft-tp": "--speculative-draft-tensor-parallel-size",
}
_HONOURED = """
    allow_credentials allowed_headers allowed_methods allowed_origins api_key chat_template config
    default_chat_template_kwargs download_dir dtype enable_prefix_caching generation_config gpu_memory_utilization
    grpc_port help hf_token host kv_cache_memory_bytes load_format max_logprobs max_model_len max_num_batched_tokens
    max_num_queued_reqs max_num_queued_tokens max_num_seqs model override_generation_config port quantization
    reasoning_parser revision root_path scheduling_policy seed shutdown_timeout ssl_ca_certs ssl_cert_reqs ssl_certfile
    disable_access_log_for_endpoints enable_force_include_usage otlp_traces_endpoint convert pooler_config runner
    enable_lora lora_modules max_lora_rank max_loras spec_method spec_model spec_tokens speculative_config
    ssl_ciphers ssl_keyfile tensor_parallel_size tokenizer tool_call_parser
"""
_NEWEST = """
    all2all_timeout_seconds enable_prefill_hold enable_prompt_token_ids endpoint_plugin_stop_timeout
    mm_encoder_fp8_scale_save_every_wrap model_share_config prefill_hold_max_wait prefill_hold_ttft_weight
    release_weight_page_cache
"""
_RETIRED = """
    calculate_kv_scales cuda_graph_sizes device disable_async_output_proc disable_cascade_attn
    disable_frontend_multiprocessing disable_log_requests disable_logprobs_during_spec_decoding
    disable_mm_preprocessor_cache enable_bf16x3_router_gemm enable_lora_bias enable_multimodal_encoder_data_parallel
    enable_prompt_adapter enable_reasoning eplb_log_balancedness eplb_step_interval eplb_window_size
    guided_decoding_backend guided_decoding_disable_additional_properties guided_decoding_disable_any_whitespace
    guided_decoding_disable_fallback log_config_file logits_processor_pattern long_lora_scaling_factors
    lora_extra_vocab_size mamba_cache_mode max_context_len_to_capture max_long_partial_prefills
    max_num_partial_prefills max_prompt_adapter_token max_prompt_adapters max_seq_len_to_capture
    multi_step_stream_outputs ngram_prompt_lookup_max ngram_prompt_lookup_min num_lookahead_slots
    num_redundant_experts num_scheduler_steps num_speculative_tokens override_attention_dtype override_neuron_config
    override_pooler_config preemption_mode prompt_adapters qlora_adapter_name_or_path quantization_param_path
    rope_scaling rope_theta scheduler_delay_factor spec_decoding_acceptance_method speculative_disable_by_batch_size
    speculative_disable_mqa_scorer speculative_draft_tensor_parallel_size speculative_max_model_len speculative_model
    speculative_model_quantization swap_space task tokenizer_pool_extra_config tokenizer_pool_size tokenizer_pool_type
    typical_acceptance_sampler_posterior_alpha typical_acceptance_sampler_posterior_threshold use_v2_block_manager
    worker_use_ray
"""

SERVE_DIALECT = Dialect(_ALIASES, {*_HONOURED.split(), *VLLM_FLAGS}, _NEWEST.split(), _RETIRED.split())
CHAT_DIALECT = Dialect(_ALIASES)  # it replaces no command of vLLM's, so nothing is shortened
