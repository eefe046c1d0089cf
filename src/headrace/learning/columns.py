"""Which column of a table holds the texts, and which the labels."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from headrace.tables.records import TableError, plain_key


class Role(NamedTuple):
    noun: str
    usual: tuple[str, ...]
    rarer: tuple[str, ...]  # these count only in a table that has none of the usual ones

    @property
    def flag(self) -> str:
        return f"--{self.noun}-column"

    def keys(self, named: Sequence[str]) -> list[str]:
        return [*map(plain_key, named), *self.usual, *self.rarer]

    def choose(self, names: Iterable[str], named: Sequence[str]) -> str | None:
        """The plain key of the column. `named` are the user's names for it, which go first."""
        by_key = {plain_key(name): name for name in names}
        for keys in ([*map(plain_key, named)], self.usual, self.rarer):
            found = [key for key in by_key if key in keys]
            if len(found) > 1:
                listed = ", ".join(repr(by_key[key]) for key in found)
                raise TableError(f"the columns {listed} could each hold the {self.noun}: name one with {self.flag}")
            if found:
                return found[0]
        return None

    def missing(self, names: Iterable[str]) -> TableError:
        listed = ", ".join(map(repr, names))[:300]
        return TableError(f"none of the columns ({listed}) is known to hold the {self.noun}: name it with {self.flag}")


def _forms(words: str, prefixes: str = "", suffixes: str = "") -> tuple[str, ...]:
    """The words themselves come first, as errors name the first few."""
    bare = words.split()
    plurals = [f"{word[:-1]}ies" if word.endswith("y") else f"{word}s" for word in bare]
    before = [f"{prefix}_{word}" for prefix in prefixes.split() for word in bare]
    after = [f"{word}_{suffix}" for suffix in suffixes.split() for word in bare]
    compounds = before + after
    return (*bare, *plurals, *compounds, *(compound.replace("_", "") for compound in compounds))


TEXT = Role(
    "text",
    _forms("text message utterance sentence query question input", "user customer client", "text body")
    + _forms("文本 消息 句子 语句 问题 用户问题 问句 テキスト texte texto testo nachricht mensaje mensagem"),
    _forms(
        "body content comment review feedback description prompt instruction phrase example request tweet", "", "text"
    )
    + _forms("内容 留言 评论 描述 示例 例句"),
)
LABEL = Role(
    "label",
    _forms("label intent category class", "true gold correct expected", "name text label")
    + _forms("classes 标签 意图 类别 分类 ラベル kategorie catégorie categoría categoria etiqueta étiquette"),
    _forms("topic tag type target sentiment queue department team 类型 主题"),
)
