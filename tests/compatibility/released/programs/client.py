from openai import OpenAI
from pydantic import BaseModel

client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none")
reply = client.chat.completions.create(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    messages=[{"role": "user", "content": "What is the capital of France?"}],
)
print(reply.choices[0].message.content)


class Pet(BaseModel):
    name: str
    age: int


messages = [{"role": "user", "content": "Rex is 3. Give this as JSON."}]
reply = client.chat.completions.parse(model="", messages=messages, response_format=Pet)
print(reply.choices[0].message.parsed)

reply = client.decisions.create(
    model="",
    input="I think I lost my card on the train.",
    questions=[
        {
            "type": "choice",
            "instructions": "Classify the intent of the bank customer's message.",
            "choices": [{"value": "lost card"}, {"value": "balance"}, {"value": "exchange rate"}],
        }
    ],
)
print(reply.answers[0].choice, reply.answers[0].probabilities)
