model: Qwen/Qwen2.5-1.5B-Instruct
host: 0.0.0.0
api-key: [first, second]
enable-prefix-caching: true
override-generation-config: {temperature: 0.2}
