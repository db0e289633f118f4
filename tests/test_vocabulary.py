"""Our shortcuts through the tokenizer against tokenizing each text whole."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onepass.prompt import vocabulary as module

FRAGMENTS = [" ", "  ", "\n", "\r\n", "\t", "\x0b", "\x1c", "'s", "'LL", "'", "word", "AB", "7", "42", ".", "?!", "_"]
ascii_texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(st.characters(max_codepoint=127), max_size=3)).map("".join)
any_texts = st.lists(
    ascii_texts | st.sampled_from(["<think>", "<|im_end|>", "e\u0301", "\u0301", "हि", "日本", "²", "\u2028"])
)


@pytest.fixture(scope="module", params=["generated", "published"])
def vocabulary(request):
    if request.param == "generated":
        return request.getfixturevalue("base_model").planner.vocabulary
    return request.getfixturevalue("golden_model")("tiny").planner.vocabulary


def whole(vocabulary, text):
    return vocabulary._tokenizer.encode(text, add_special_tokens=False).ids


@settings(max_examples=300)
@given(ascii_texts)
def test_the_word_table_agrees(vocabulary, text):
    assert vocabulary.encode([text])[0].tolist() == whole(vocabulary, text)


@settings(max_examples=200)
@given(st.lists(any_texts.map("".join), max_size=3))
def test_cutting_at_every_safe_place_changes_nothing(vocabulary, texts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "PIECE_CHARACTERS", 1)
        assert [ids.tolist() for ids in vocabulary.encode(texts)] == [whole(vocabulary, text) for text in texts]


@given(st.lists(st.sampled_from([*module.CONTROL_TOKENS, "a", "\n", "<|", "|>"])).map("".join))
def test_text_never_becomes_a_control_token(vocabulary, text):
    assert set(vocabulary.encode([text])[0].tolist()).isdisjoint(vocabulary.control.values())
