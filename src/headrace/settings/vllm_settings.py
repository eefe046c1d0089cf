"""Every setting of vLLM's engine and server, from 0.6 to 0.36, that headrace does not honour."""

from collections.abc import Callable

from headrace.limits import MAX_HEAD_BYTES
from headrace.settings.foreign import Foreign, Takes, always_on, ignored, refused

NOTHING = Takes.NOTHING
ONE = Takes.ONE
SEVERAL = Takes.SEVERAL

_ALWAYS_ON = always_on("""
    enable_auto_tool_choice enable_prompt_tokens_details enable_reasoning enable_tokenizer_info_endpoint
    guided_decoding_disable_additional_properties guided_decoding_disable_any_whitespace
    guided_decoding_disable_fallback
""")

_KERNELS = {
    **ignored(NOTHING, """
        allow_deprecated_quantization disable_cascade_attn enable_bf16x3_router_gemm enable_flashinfer_autotune
        enforce_eager monokernel use_fp64_gumbel
    """),
    **ignored(ONE, """
        additional_config attention_backend attention_config compilation_config guided_decoding_backend ir_op_priority
        kernel_config linear_backend max_context_len_to_capture max_cudagraph_capture_size max_seq_len_to_capture
        model_impl moe_backend optimization_level override_neuron_config performance_mode sparse_indexer_topk_backend
    """),
    **ignored(SEVERAL, "cuda_graph_sizes cudagraph_capture_sizes"),
}  # fmt: skip

_SCHEDULING = {
    **ignored(NOTHING, """
        async_scheduling disable_async_output_proc disable_frontend_multiprocessing enable_chunked_prefill
        enable_prefill_hold long_prefill_token_threshold_adaptive multi_step_stream_outputs scheduler_reserve_full_isl
    """),
    **ignored(ONE, """
        api_server_count async_scheduling_depth cache_aware_admission_threshold cache_aware_admission_window
        long_prefill_token_threshold max_long_partial_prefills max_num_active_seqs max_num_partial_prefills
        max_num_scheduled_tokens num_lookahead_slots num_scheduler_steps preemption_mode prefill_hold_max_wait
        prefill_hold_ttft_weight prefill_schedule_interval renderer_num_workers scheduler_cls scheduler_delay_factor
        sse_keep_alive_interval stream_interval tokenizer_pool_extra_config tokenizer_pool_size tokenizer_pool_type
        watermark
    """),
}  # fmt: skip

_MEMORY = {
    **ignored(NOTHING, """
        calculate_kv_scales checkpoint_prepare_on_startup disable_hybrid_kv_cache_manager enable_cumem_allocator
        enable_extensible_kv_cache enable_nccl_comm_suspend enable_shm_tensor_arena enable_sleep_mode
        kv_sharing_fast_prefill numa_bind sleep_mode_offload_cudagraph swa_bounded_replay use_v2_block_manager
    """),
    **ignored(ONE, """
        block_size cpu_offload_gb kv_events_config kv_offloading_backend kv_offloading_size kv_transfer_config
        max_async_kv_loads_per_step max_num_inflight_kv_loads num_gpu_blocks_override offload_backend
        offload_group_size offload_num_in_group offload_prefetch_step prefix_cache_retention_interval
        prefix_caching_hash_algo prefix_match_unit quantization_param_path sleep_mode_backend swap_space
    """),
    **ignored(SEVERAL, """
        cpu_offload_params kv_cache_dtype_skip_layers numa_bind_cpus numa_bind_nodes offload_params
        sleep_preserve_parameter_names
    """),
}  # fmt: skip

_LOADING = {
    **ignored(NOTHING, "release_weight_page_cache shuffle_safetensors_files trust_remote_code use_tqdm_on_load"),
    **ignored(ONE, """
        chat_template_content_format code_revision max_parallel_loading_workers model_loader_extra_config
        model_share_config pt_load_map_location safetensors_load_strategy safetensors_prefetch_block_size
        safetensors_prefetch_num_threads
    """),
    **ignored(SEVERAL, "ignore_patterns served_model_name"),  # `serve` honours the second; elsewhere nothing has a name
}  # fmt: skip

_PARALLELISM = {
    **ignored(NOTHING, """
        data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb dcp_q_replicate
        disable_custom_all_reduce disable_nccl_for_dp_synchronization enable_batch_sharded_sampling enable_dbo
        enable_elastic_ep enable_ep_weight_filter enable_eplb enable_expert_parallel enable_fault_tolerance
        enable_hc_sp eplb_log_balancedness worker_use_ray
    """),
    **ignored(ONE, """
        all2all_backend all2all_timeout_seconds cp_kv_cache_interleave_size
        cpu_distributed_timeout_seconds data_parallel_address data_parallel_backend
        data_parallel_coordinator_startup_timeout_seconds data_parallel_rank data_parallel_rpc_port
        data_parallel_size_local data_parallel_start_rank data_parallel_supervisor_port dbo_decode_token_threshold
        dbo_prefill_token_threshold dbo_schedule dcp_comm_backend dcp_kv_cache_interleave_size
        decode_context_parallel_size distributed_executor_backend distributed_timeout_seconds
        dp_supervisor_probe_failure_threshold dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s
        dp_sync_interval elastic_ep_max_dp_size eplb_config eplb_step_interval eplb_window_size
        expert_placement_strategy fault_tolerance_config headless_client_handshake_address master_addr master_port
        nnodes node_rank num_redundant_experts pipeline_parallel_size pp_microbatch_min_tokens
        prefill_context_parallel_size ubatch_size
    """),
}  # fmt: skip

_SPECULATION = {
    **ignored(NOTHING, "disable_logprobs_during_spec_decoding speculative_disable_mqa_scorer"),
    **ignored(ONE, """
        spec_decoding_acceptance_method speculative_disable_by_batch_size speculative_draft_tensor_parallel_size
        speculative_max_model_len typical_acceptance_sampler_posterior_alpha
        typical_acceptance_sampler_posterior_threshold
    """),
}  # fmt: skip

_REPORTING = {
    **ignored(NOTHING, """
        aggregate_engine_logging cudagraph_metrics disable_fastapi_docs disable_log_requests disable_log_stats
        disable_uvicorn_access_log enable_layerwise_nvtx_tracing enable_log_deltas
        enable_log_outputs enable_log_requests enable_logging_iteration_details enable_mfu_metrics enable_offline_docs
        enable_per_request_metrics enable_request_id_headers enable_server_load_tracking fail_on_environ_validation
        jit_monitor_verbose kv_cache_metrics log_error_stack ray_workers_use_nsight
    """),
    **ignored(ONE, """
        custom_histogram_buckets fingerprint_mode fingerprint_value jit_monitor_mode
        kv_cache_metrics_sample log_config_file log_level logging_config max_log_len
        per_request_spec_decode_metrics profiler_config show_hidden_metrics_for_version uvicorn_log_level
        watchdog_config
    """),
    **ignored(SEVERAL, "collect_detailed_traces"),
}  # fmt: skip

# These only tune vLLM's way with adapters, or a model, an input or a route that is itself refused.
_OF_WHAT_IS_REFUSED = {
    **ignored(NOTHING, """
        cohere_is_reasoning_model disable_chunked_mm_input disable_mm_preprocessor_cache enable_flash_late_interaction
        enable_lora_bias enable_lora_embedding_modules enable_mamba_cache_stochastic_rounding
        enable_mamba_shared_prefix_checkpoint enable_mixed_moe_lora_format
        enable_moe_shared_loras enable_multimodal_encoder_data_parallel enable_prompt_adapter enable_scale_out
        fully_sharded_loras interleave_mm_strings language_model_only mm_device_do_normalize
        mm_encoder_fp8_scale_save_every_wrap skip_mm_profiling specialize_active_lora use_replayssm
    """),
    **ignored(ONE, """
        anthropic_disabled_thinking_effort cohere_format ec_events_config ec_manager_config ec_transfer_config
        encoder_cache_size endpoint_plugin_stop_timeout engram_config gdn_prefill_backend kda_decode_backend
        kda_prefill_backend limit_mm_per_prompt lora_dtype lora_extra_vocab_size lora_split_k_reduction mamba_backend
        mamba_block_size mamba_cache_dtype mamba_cache_mode mamba_cache_philox_rounds
        mamba_prefill_backend mamba_ssm_cache_dtype mamba_ssu_algorithm max_cpu_loras max_expert_lora_rank
        max_lora_cls_labels max_prompt_adapter_token max_prompt_adapters media_io_kwargs
        mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_margin
        mm_encoder_fp8_scale_save_path mm_encoder_tp_mode mm_hasher_algorithm mm_ipc_gpu_memory_gb
        mm_processor_cache_gb mm_processor_cache_type mm_processor_device mm_processor_kwargs mm_shm_cache_buffer_name
        mm_shm_cache_max_object_size_mb mm_tensor_ipc mm_tensor_refs_config
        replayssm_buffer_len video_pruning_method video_pruning_rate
    """),
    **ignored(SEVERAL, "allowed_media_domains long_lora_scaling_factors"),
}  # fmt: skip

_ADAPTERS = "only LoRA adapters are supported, which `serve` takes as --lora-modules"
_MEDIA = "images and audio are not supported"
_OVERRIDES = "edit the model's config.json instead"
_PLUG_INS = "plug-ins are not supported"
_OUTPUTS = "only text, token ids and logprobs are returned"

_GRAMMAR_TUNING = {"backend", "disable_additional_properties", "disable_any_whitespace", "disable_fallback"}


def _only_tunes_grammars(config: object) -> bool:
    return isinstance(config, dict) and {name for name, value in config.items() if value} <= _GRAMMAR_TUNING


def _no_limit_below(least: int) -> Callable[[object], bool]:
    return lambda limit: isinstance(limit, int) and not 0 < limit < least


_CHANGE_ANSWERS = {
    "aux_output_config": refused(ONE, _OUTPUTS),
    "config_format": refused(ONE, "the model is read from its config.json", "auto", "hf"),
    "default_mm_loras": refused(ONE, _MEDIA),
    "diffusion_config": refused(ONE, "diffusion models are not supported"),
    "disable_sliding_window": refused(NOTHING, "set max_model_len to the window's length instead"),
    "enable_return_routed_experts": refused(NOTHING, _OUTPUTS),
    "enable_tower_connector_lora": refused(NOTHING, _MEDIA),
    "enable_trace_replay": refused(NOTHING, "requests cannot dictate their answers"),
    "exclude_tools_when_tool_choice_none": refused(NOTHING, "a request's tools are always in its prompt"),
    "hf_config_path": refused(ONE, _OVERRIDES),
    "hf_overrides": refused(ONE, _OVERRIDES),
    "io_processor_plugin": refused(ONE, _PLUG_INS),
    "kv_cache_dtype": refused(ONE, "keys and values are kept in 16 bits", "auto", "bfloat16", "float16"),
    "logits_processors": refused(SEVERAL, _PLUG_INS),
    "logprobs_mode": refused(ONE, "logprobs are always the model's own", "raw_logprobs"),
    "lora_target_modules": refused(SEVERAL, "all of an adapter is applied"),
    "masked_token_ids": refused(SEVERAL, "list them as suppress_tokens in the model's generation_config.json"),
    "mm_encoder_only": refused(NOTHING, _MEDIA),
    "model_class_overrides": refused(ONE, _PLUG_INS),
    "override_attention_dtype": refused(ONE, "the back end chooses attention's type"),
    "override_pooler_config": refused(ONE, "give a JSON object"),
    "prompt_adapters": refused(SEVERAL, _ADAPTERS),
    "qlora_adapter_name_or_path": refused(ONE, _ADAPTERS),
    "quantization_config": refused(ONE, "use quantization, or a checkpoint that is already quantised"),
    "reasoning_config": refused(ONE, "use reasoning_parser"),
    "reasoning_effort_map": refused(ONE, "a request's effort reaches the template as it is"),
    "reasoning_parser_plugin": refused(ONE, _PLUG_INS),
    "response_role": refused(ONE, "replies come from the assistant", "assistant"),
    "return_sampling_mask": refused(NOTHING, _OUTPUTS),
    "return_tokens_as_token_ids": refused(NOTHING, "logprobs show tokens as text"),
    "rope_scaling": refused(ONE, _OVERRIDES),
    "rope_theta": refused(ONE, _OVERRIDES),
    "skip_tokenizer_init": refused(NOTHING, "the tokenizer is always loaded"),
    "structured_outputs_config": Foreign(ONE, "it cannot constrain reasoning or load plug-ins", _only_tunes_grammars),
    "task": refused(ONE, "only generate, embed, classify and score are supported", "auto"),
    "tokenizer_mode": refused(ONE, "the tokenizer is read from tokenizer.json", "auto", "hf", "slow"),
    "tokenizer_revision": refused(ONE, "the tokenizer has the model's revision: name another's folder with tokenizer"),
    "tool_parser_plugin": refused(ONE, _PLUG_INS),
    "tool_server": refused(ONE, "the client runs the tools"),
    "tool_strict_level": refused(ONE, "only a request's tool_choice constrains its calls", "auto"),
    "watermark_config": refused(ONE, "text is not watermarked"),
    "weight_transfer_config": refused(ONE, "weights cannot change while the engine runs"),
    "worker_cls": refused(ONE, _PLUG_INS, "auto"),
    "worker_extension_cls": refused(ONE, _PLUG_INS),
}

_CHANGE_SECURITY = {
    "allowed_local_media_path": refused(ONE, _MEDIA),
    "enable_mm_embeds": refused(NOTHING, _MEDIA),
    "enable_prompt_embeds": refused(NOTHING, "prompts must be text or token ids"),
    "enable_prompt_token_ids": refused(NOTHING, "a chat's prompt always comes from its messages"),
    "enable_ssl_refresh": refused(NOTHING, "send SIGHUP to have the certificates read again"),
    "grpc": refused(NOTHING, "the gRPC API is Triton's: see --grpc-port"),
    "h11_max_header_count": Foreign(ONE, "a request's head is limited by its size alone", _no_limit_below(256)),
    "h11_max_incomplete_event_size": Foreign(ONE, "a request's head may have 64 KiB", _no_limit_below(MAX_HEAD_BYTES)),
    "headless": refused(NOTHING, "for more machines, see --ray-address"),
    "logits_processor_pattern": refused(ONE, _PLUG_INS),
    "max_tokenize_tokens": Foreign(ONE, "a text is limited by its characters alone", _no_limit_below(2**17)),
    "middleware": refused(ONE, f"{_PLUG_INS}: put a proxy in front"),
    "tokens_only": refused(NOTHING, "the routes that take text cannot be closed"),
    "trust_request_chat_template": refused(NOTHING, "requests cannot bring a template"),
    "trust_request_mm_kwargs": refused(NOTHING, _MEDIA),
    "uds": refused(ONE, "the server listens on TCP alone: see --host and --port"),
}

# To pass these over would put the model on other devices than those that were meant.
_CHOOSE_DEVICES = {
    "data_parallel_size": refused(ONE, "only `headrace serve --data-parallel-size` starts replicas", 1),
    "device_ids": refused(ONE, "give the GPUs' numbers, or put their UUIDs in CUDA_VISIBLE_DEVICES"),
}

VLLM_FLAGS = {
    **_ALWAYS_ON,
    **_KERNELS,
    **_SCHEDULING,
    **_MEMORY,
    **_LOADING,
    **_PARALLELISM,
    **_SPECULATION,
    **_REPORTING,
    **_OF_WHAT_IS_REFUSED,
    **_CHANGE_ANSWERS,
    **_CHANGE_SECURITY,
    **_CHOOSE_DEVICES,
}

# `LLM(...)` and a model.json take a few that have no flag.
VLLM_SETTINGS = {
    **VLLM_FLAGS,
    **ignored(ONE, "_api_process_count _api_process_rank enable_mm_processor_stats mamba_config"),
    "chat_template_config": refused(ONE, "use chat_template and default_chat_template_kwargs"),
    "model_weights": refused(ONE, "the weights are those of the model that is named"),
}
