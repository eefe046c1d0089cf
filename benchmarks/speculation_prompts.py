"""Eight prompts of each kind, written by a model for this benchmark."""

_TEXTS = [
    "The town library will close for repairs on the third of March. The roof has leaked since last autumn, and the "
    "reading room needs new windows. Books that are due during the closure can be returned at the post office on Mill "
    "Street. The library expects to open again on the tenth of May, with longer hours on Saturdays.",
    "To reset the router, hold the small button on the back for ten seconds. The green light will blink three times "
    "and then go out. Wait two minutes before you connect again. The default password is printed on the label under "
    "the device, and you should change it after you first log in.",
    "Honey bees tell each other where flowers are by dancing. A bee that has found food runs in a straight line across "
    "the comb while shaking her body. The angle of the run shows the direction relative to the sun, and its length "
    "shows the distance. Other bees follow the dancer and then fly out to the same place.",
    "Customers may return unused items within thirty days of delivery. The item must be in its original packaging, "
    "and the receipt must be included. Refunds are paid to the original card within five working days. We do not "
    "accept returns of food, plants or items that were made to order.",
    "The meeting began at nine with a review of last quarter. Sales rose by eight percent in the north but fell in the "
    "south, where two shops were closed by floods. The team agreed to delay the new catalogue until June. The next "
    "meeting will be held in the small conference room on the second floor.",
    "Put the rice in a sieve and rinse it until the water runs clear. Add it to a pan with twice its volume of water "
    "and a pinch of salt. Bring it to the boil, cover the pan, and cook on a low heat for twelve minutes. Leave it to "
    "stand for five minutes before you stir it with a fork.",
    "A water mill takes its power from a river. A weir raises the level of the water, and a channel called the "
    "headrace carries it to the wheel. The wheel turns a shaft, and wooden gears pass the motion to the upper stone. "
    "The water then returns to the river through the tailrace.",
    "The night train leaves the central station at ten and reaches the coast at seven the next morning. Each cabin has "
    "two beds, a basin and a reading lamp. Breakfast is served in the dining car from half past five. Bicycles can be "
    "carried in the last coach if a place has been booked in advance.",
]
_EDITS = [
    'Replace "March" with "April"',
    'Replace "router" with "modem"',
    'Replace "flowers" with "blossoms"',
    'Replace "thirty" with "sixty"',
    'Replace "June" with "July"',
    'Replace "twelve" with "fifteen"',
    'Replace "wooden" with "iron"',
    'Replace "coast" with "capital"',
]
_QUESTIONS = [
    "Why is the library closing, and where can books be returned?",
    "How do I reset the router, and where is the password?",
    "How does a bee show the direction and the distance of food?",
    "What are the conditions for a return, and how are refunds paid?",
    "What happened to sales, and what did the team agree?",
    "What should I do after rinsing the rice?",
    "How does the water get to the wheel, and how does the wheel turn the stone?",
    "What is in a cabin, and can I bring a bicycle?",
]

PROMPTS = {
    "editing": [
        f"{edit} in this text, and give the whole text back.\n\n{text}"
        for edit, text in zip(_EDITS, _TEXTS, strict=True)
    ],
    "answering": [
        f"{text}\n\nAnswer from the text above. {question}" for question, text in zip(_QUESTIONS, _TEXTS, strict=True)
    ],
    "open-ended": [
        "Why is the sky blue? Answer in one paragraph.",
        "Write a short poem about a river.",
        "Give me one piece of advice for a first day at work, in a few sentences.",
        "Explain in one paragraph what a hash table is.",
        "Describe an imaginary island in three sentences.",
        "What makes a good friend? Answer in a few sentences.",
        "Write a short thank-you note to a neighbour who watered my plants.",
        "In one paragraph, why do leaves change colour in autumn?",
    ],
}
