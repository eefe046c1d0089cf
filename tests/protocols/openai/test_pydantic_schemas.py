"""A real model under a schema as pydantic writes it, which says nothing of further keys."""

import json

from pydantic import BaseModel


class Pet(BaseModel):
    name: str
    age: int


def test_a_real_model_invents_no_keys(real_server):
    schema = Pet.model_json_schema()
    assert "additionalProperties" not in schema

    def answers(schema):
        reply = real_server.client.chat.completions.create(
            model="test",
            messages=[{"role": "user", "content": "Rex is 3 years old. Extract the pet."}],
            response_format={"type": "json_schema", "json_schema": {"name": "Pet", "schema": schema}},
            temperature=1,
            seed=1,
            n=20,
            max_tokens=40,
        )
        return [(choice.finish_reason, choice.message.content) for choice in reply.choices]

    as_written = answers(schema)
    assert as_written == answers(schema | {"additionalProperties": False})
    # When it samples, this model now and then runs on inside a value, which the schema allows.
    finished = [json.loads(text) for reason, text in as_written if reason == "stop"]
    assert len(finished) >= 18
    assert all(list(pet) == ["name", "age"] for pet in finished)
