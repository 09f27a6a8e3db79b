from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def save(name, words, special):
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(name)
    return name


def test_a_summary_of_a_real_vocabulary(run, gguf_path):
    status, out, err = run("vocab", gguf_path)
    assert (status, err) == (0, "")
    assert "49,152: 49,135 text, 17 control" in out
    assert "2 '<|im_end|>'" in out
    assert "Missing bytes  04 06 13-14 16 1d f1-f2" in out
    assert out.splitlines()[-1].split() == ["16", "control", "'<empty_output>'"]


def test_encoding_shows_bytes_that_are_part_of_a_character(run, gguf_path, vocab):
    [record] = run("vocab", gguf_path, "--encode", "a 𓀀", "--json").records
    assert [token["id"] for token in record["tokens"]] == vocab.encode("a 𓀀")
    assert b"".join(bytes.fromhex(token["hex"]) for token in record["tokens"]) == "a 𓀀".encode()


def test_a_long_list_is_cut_unless_all_is_asked_for(run):
    save("a.json", "ab", [f"<{number}>" for number in range(25)])
    assert "and 5 more" in run("vocab", "a.json").out
    assert "'<24>'" in run("vocab", "a.json", "--all").out
    assert len(run("vocab", "a.json", "--json").records[0]["markers"]) == 25


def test_two_vocabularies_are_compared_id_by_id(run):
    save("a.json", "abc", ["</s>"])
    assert run("vocab", "a.json", save("same.json", "abc", ["</s>"])).status == 0
    outcome = run("vocab", "a.json", save("b.json", "acd", ["</s>", "<x>"]), "--json")
    [facts] = outcome.records
    assert (outcome.status, facts["shared_text"], facts["own_text"]) == (1, 2, [1, 1])
    changed = [[token and token["text"] for token in pair] for pair in facts["changed"]]
    assert changed == [["b", "c"], ["c", "d"], [None, "<x>"]]
    assert "Ids that differ: 3" in run("vocab", "a.json", "b.json").out
    assert run("vocab", "a.json", "b.json", "--encode", "a").status == 0
    assert run("vocab", "a.json", "b.json", "--encode", "c").status == 1


def test_a_tokens_control_characters_are_never_written_raw(run):
    out = run("vocab", save("a.json", "ab", ["\x1b[2J\x9b\u202e"])).out
    assert r"'\x1b[2J\x9b\u202e'" in out


def test_a_file_that_is_no_vocabulary_gets_one_line(run):
    status, out, err = run("vocab", "person.json")
    assert (status, out, err.count("\n")) == (2, "", 1)
