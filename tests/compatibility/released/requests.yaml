# A request for each route of the manual, with the fields that it lists, and the keys that it promises in the reply.
- path: /v1/completions
  body: {prompt: Rivers, max_tokens: 3, min_tokens: 1, temperature: 0.5, top_p: 0.9, top_k: -1, min_p: 0.1, seed: -1,
    presence_penalty: 0.1, frequency_penalty: 0.1, repetition_penalty: 1.1, logit_bias: {"5": 200}, n: 2, stop: [zz],
    stop_token_ids: [7], ignore_eos: true, include_stop_str_in_output: true, skip_special_tokens: false, best_of: 1,
    add_special_tokens: false, prompt_logprobs: 1, logprobs: 1, echo: true, truncate_prompt_tokens: -1,
    truncation_side: left, cache_salt: salt, priority: 1, request_id: one, an_unknown_field: 1}
  keys: [finish_reason, logprobs, prompt_logprobs, prompt_tokens, cached_tokens]
- path: /v1/completions
  body: {prompt: [[5, 6], [7]], max_tokens: 1, logprobs: 0, logprob_token_ids: [9]}
  keys: [top_logprobs]
- path: /v1/chat/completions
  body: {messages: [{role: developer, content: Be brief.}, {role: user, content: [{type: text, text: Hi}]}],
    max_completion_tokens: 2, logprobs: true, top_logprobs: 2, chat_template_kwargs: {a: 1}, reasoning_effort: low,
    include_reasoning: false, stream: true, stream_options: {include_usage: true, continuous_usage_stats: true}}
  keys: [delta, top_logprobs, usage]
- path: /v1/chat/completions
  body: {messages: [{role: user, content: Hi}, {role: assistant, content: Hel}], max_tokens: 1,
    add_generation_prompt: false, continue_final_message: true}
  keys: [message]
- path: /v1/chat/completions
  body: {messages: [{role: user, content: Wave.}], temperature: 0, max_tokens: 60, tool_choice: required,
    parallel_tool_calls: false, tools: [{type: function, function: {name: wave, parameters: {type: object,
    properties: {}, additionalProperties: false}}}]}
  keys: [tool_calls, arguments]
- {path: /v1/completions, body: {prompt: A, guided_choice: [b, c]}, keys: [text]}
- {path: /v1/completions, body: {prompt: A, guided_regex: "[bc]"}, keys: [text]}
- {path: /v1/completions, body: {prompt: A, guided_grammar: 'root ::= "b"'}, keys: [text]}
- {path: /v1/completions, body: {prompt: A, guided_json: {type: boolean}}, keys: [text]}
- {path: /v1/completions, body: {prompt: A, max_tokens: 2, response_format: {type: json_object}}, keys: [text]}
- path: /v1/completions
  body: {prompt: A, structured_outputs: {json: {type: boolean}, whitespace_pattern: " ?"}}
  keys: [text]
- path: /v1/completions
  body: {prompt: A, max_tokens: 2, response_format: {type: structural_tag, triggers: [<f],
    structures: [{begin: <f>, schema: {type: boolean}, end: </f>}]}}
  keys: [text]
- path: /v1/decisions
  body: {input: Fine., questions: [{type: predicate, instructions: Is it good, name: good},
    {type: score, instructions: How good is it, levels: [{label: poor}, {label: fine, description: not poor}]}]}
  keys: [probability, score, probabilities, confidence, output_tokens]
- {path: /tokenize, body: {prompt: Hi, return_token_strs: true}, keys: [count, max_model_len, tokens, token_strs]}
- {path: /detokenize, body: {tokens: [5]}, keys: [prompt]}
- {path: /tokenizer_info, keys: [chat_template, model_max_length]}
- {path: /v1/models, keys: [root, max_model_len]}
- {path: /load, keys: [server_load]}
- {path: /version, keys: [version]}
- {path: /v2/models/test/generate, body: {text_input: Rivers, parameters: {max_tokens: 2}}, keys: [text_output]}
- path: /v2/models/test/versions/1/generate_stream
  body: {text_input: Rivers, stream: true, sampling_parameters: {max_tokens: 2, logprobs: 1}, return_logprobs: true,
    exclude_input_in_output: true, return_finish_reason: true, return_cumulative_logprob: true,
    return_num_input_tokens: true, return_num_output_tokens: true}
  keys: [text_output, finish_reason, cumulative_logprob, logprobs, num_input_tokens, num_output_tokens]
- path: /api/chat
  body: {model: "TEST:latest", messages: [{role: user, content: Hi}], logprobs: true, keep_alive: 0, options: {
    num_predict: 2, temperature: 1, top_k: 5, top_p: 0.9, min_p: 0.1, presence_penalty: 0.1, frequency_penalty: 0.1,
    seed: 1, stop: [zz], repeat_penalty: 1.1, repeat_last_n: 0, typical_p: 1, num_ctx: 10, num_gpu: 1, num_thread: 1}}
  keys: [message, logprobs, load_duration, prompt_eval_duration, eval_duration, prompt_eval_count]
- path: /api/generate
  body: {model: test, prompt: Hi, system: Be brief., format: json, think: false, options: {num_predict: 2}}
  keys: [response, context]
- {path: /api/show, body: {model: test}, keys: [capabilities]}
- {path: /api/tags, keys: [digest]}
- {path: /worker_generate, body: {prompt: Hi, max_new_tokens: 2}, keys: [text, error_code, usage]}
- {path: /worker_get_status, body: {}, keys: [model_names, queue_length]}
