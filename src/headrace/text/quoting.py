"""Encodes a text whose quoted markers must not become the ids of real ones."""

import secrets
from collections.abc import Iterator

from tokenizers import AddedToken, Encoding, Tokenizer

from headrace.text.marked_text import MarkedText, mask
from headrace.text.patterns import any_of


class QuotingEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        by_id: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
        self._added = {token.content: token for token in by_id.values()}
        self._added_ids = {token.content: token_id for token_id, token in by_id.items()}
        self._added_token = any_of(self._added)

        # A normaliser, such as NFKC, can make one of these out of other characters.
        normalized = {token_id: token.content for token_id, token in by_id.items() if token.normalized}
        tags = {token_id: content for token_id, content in normalized.items() if content.startswith(("<", "["))}
        self.disguisable = tags if tokenizer.normalizer else {}

        # The same tokenizer without added tokens, but for one that nobody can write.
        self._bare = Tokenizer(tokenizer.model)
        if tokenizer.normalizer:
            self._bare.normalizer = tokenizer.normalizer
        if tokenizer.pre_tokenizer:
            self._bare.pre_tokenizer = tokenizer.pre_tokenizer
        self._lead = secrets.token_hex(16)
        self._bare.add_special_tokens([AddedToken(self._lead, normalized=False)])

    def encode(self, marked: MarkedText) -> list[int]:
        """As the tokenizer does, take out the added tokens, and encode the text between them."""
        marked = self._mask_disguised(marked)
        ids: list[int] = []
        position = 0
        takes_space = False
        for match in self._added_token.finditer(marked.masked):
            token = self._added[match[0]]
            ids += self._encode_between(marked, position, match.start(), takes_space, token.lstrip)
            ids.append(self._added_ids[token.content])
            position = match.end()
            takes_space = token.rstrip
        return ids + self._encode_between(marked, position, len(marked.text), takes_space, False)

    def has_disguised(self, text: str) -> bool:
        return bool(self.disguisable) and any(self._disguised(text))

    def _disguised(self, text: str) -> Iterator[tuple[int, int]]:
        encoding = _encode(self._tokenizer, text)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self.disguisable and self.disguisable[token] not in text[start:end]:
                yield start, end

    def _mask_disguised(self, marked: MarkedText) -> MarkedText:
        if not self.disguisable:
            return marked
        characters = list(marked.masked)
        for start, end in self._disguised(marked.text):
            characters[start:end] = mask(end - start)
        return MarkedText(marked.text, "".join(characters))

    def _encode_between(self, whole: MarkedText, start: int, end: int, lstrip: bool, rstrip: bool) -> list[int]:
        follows_token = start > 0
        if lstrip:
            start = end - len(whole.text[start:end].lstrip())
        if rstrip:
            end = start + len(whole.text[start:end].rstrip())
        if start == end:
            return []
        # Some tokenizers put a space at the very start of their input, and not after a token.
        lead = MarkedText.trusted(self._lead if follows_token else "")
        ids = self._encode_bare(lead.followed_by(whole.cut(start, end)))
        return ids[1:] if follows_token else ids

    def _encode_bare(self, marked: MarkedText) -> list[int]:
        """A marker that still has its usual ids, as `[INST]` has where it is no token, is spelled out."""
        encoding = _encode(self._bare, marked.text)
        spellings = [[token] for token in encoding.ids]
        offsets = encoding.offsets
        first = 0
        for start, end in marked.quoted_markers():
            while first < len(offsets) and offsets[first][1] <= start:
                first += 1
            last = first
            while last < len(offsets) and offsets[last][0] < end:
                last += 1
            own_id = self._added_ids.get(marked.text[start:end])
            if first < last and (own_id is None or [own_id] in spellings[first:last]):
                spellings[first:last] = self._respelled(spellings[first:last])
        return [token for spelling in spellings for token in spelling]

    def _respelled(self, spellings: list[list[int]]) -> list[list[int]]:
        """With a token for each character. If it had that already, only a space can tell it from the marker."""
        spelled = [[each for token in spelling for each in self._characters(token)] for spelling in spellings]
        if spelled == spellings:
            middle = max(0, len(spelled) // 2 - 1)
            spelled[middle] = spelled[middle] + _encode(self._bare, self._lead + " ").ids[1:]
        return spelled

    def _characters(self, token: int) -> list[int]:
        piece = self._bare.id_to_token(token) or ""
        if piece.startswith("<0x"):  # a single byte
            return [token]
        return [each.id for character in piece for each in self._bare.model.tokenize(character)]


def _encode(tokenizer: Tokenizer, text: str) -> Encoding:
    """Unlike `encode`, the batch call releases the GIL."""
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]
