"""`Checkpoint.tokens`."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptio

TEXT = ["The naïve café's owner said: 你好, world!", "the other owners said hello to the world"] * 5


@pytest.fixture
def repo(tmp_path):
    save_file({"embed.weight": np.array([[0.0], [5], [1], [9], [2]])}, tmp_path / "model.safetensors")
    return tmp_path


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["BPE", "WordPiece", "Unigram"])
def test_they_are_the_tokenizers_own(repo, kind):
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    trained = Tokenizer(getattr(models, kind)())
    split = {"BPE": "ByteLevel", "WordPiece": "Whitespace", "Unigram": "Metaspace"}[kind]
    trained.pre_tokenizer = getattr(pre_tokenizers, split)()
    trained.train_from_iterator(
        TEXT, getattr(trainers, f"{kind}Trainer".replace("BPE", "Bpe"))(vocab_size=70, special_tokens=["<s>"])
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained)
    tokenizer.add_tokens(["<tool call>", "\n\n"])
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(repo)
    assert ckptio.open(repo).tokens == tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    if kind != "Unigram":  # The older files, which have no added tokens.
        (repo / "tokenizer.json").unlink()
        trained.model.save(str(repo))
        assert ckptio.open(repo).tokens == list(
            map(trained.id_to_token, range(trained.get_vocab_size(False)))
        )


@pytest.mark.heavy
def test_a_gguf_file_has_its_own(tmp_path):
    import gguf

    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_token_list(["<s>", "Ġthe", "你"])
    writer.add_tensor("w", np.ones(2, "float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert ckptio.open(tmp_path / "a.gguf").tokens == ["<s>", "Ġthe", "你"]


def test_any_kind_of_id(repo):
    (repo / "vocab.txt").write_text("a\nb\nc\n")
    (repo / "config.json").write_text('{"vocab_size": 5}')
    ckpt = ckptio.open(repo)
    tokens, embedding = ckpt.select("embed.*").tokens, ckpt["embed.weight"]
    assert (len(tokens), tokens[-1], tokens[1:], tokens.index("b")) == (3, "c", ["b", "c"], 1)
    assert (tokens[embedding.argmin()], tokens[np.array([[2], [0]])]) == ("a", [["c"], ["a"]])
    assert tokens[embedding.topk(2).positions] == [None, "b"]  # The first is a row of padding.
    assert ckpt.tokens is ckpt.tokens
    with pytest.raises(IndexError, match="no token 5: the last is 2"):
        tokens[5]
    with pytest.raises(TypeError, match=r"tokens\.index"):
        tokens["a"]


def test_a_missing_or_absurd_vocabulary(repo):
    with pytest.raises(ckptio.NotFoundError, match="no list of tokens"):
        ckptio.open(repo).tokens  # noqa: B018
    (repo / "vocab.json").write_text(json.dumps({"a": 0, "b": 10**15}))
    with pytest.raises(ckptio.FormatError, match="has 2 tokens, and gives one the id"):
        ckptio.open(repo).tokens  # noqa: B018


def test_tokens_that_only_the_tokenizers_config_has(repo):
    (repo / "vocab.json").write_text('{"a": 0, "b": 1}')
    (repo / "tokenizer_config.json").write_text('{"added_tokens_decoder": {"2": {"content": "<new>"}}}')
    assert ckptio.open(repo).tokens == ["a", "b", "<new>"]


@pytest.mark.parametrize("number", [None, "1", -1, True])
def test_a_token_with_no_id_is_refused(repo, number):
    added = {"model": {"vocab": {"a": 0}}, "added_tokens": [{"content": "b", "id": number}]}
    for tokenizer in ({"model": {"vocab": {"a": 0, "b": number}}}, added):
        (repo / "tokenizer.json").write_text(json.dumps(tokenizer))
        with pytest.raises(ckptio.FormatError, match=r"tokenizer\.json .*not a whole number"):
            ckptio.open(repo).tokens  # noqa: B018
