from headrace import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
for output in llm.generate(["One, two,", "The capital of France is"], SamplingParams(temperature=0)):
    print(output.outputs[0].text)
