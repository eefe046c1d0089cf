"""Recognise the intents of a few messages: `python examples/intents.py [MODEL]`."""

import sys

from headrace import LLM

INTENTS = {
    "lost card": "a card is missing or was stolen",
    "balance": "how much money is in an account",
    "exchange rate": "what another currency costs",
}
MESSAGES = [
    "I think I lost my card on the train.",
    "How much money do I have left?",
    "How many yen do I get for a euro?",
]

llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct")
results = llm.classify(MESSAGES, INTENTS, "Classify the intent of the bank customer's message.")
for message, result in zip(MESSAGES, results, strict=True):
    print(f"{result.label} ({result.probabilities[result.label]:.0%}): {message}")
