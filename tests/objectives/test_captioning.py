"""The encoder-decoder, and captioning as an objective."""

import pytest
import torch
import torch.nn.functional as F
from helpers import call, events, on_ranks, picture, series, small, train, write_tar
from readers import tensor_files
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer, models, pre_tokenizers

import swinvit
from swinvit.models.text import Decoder, TokenEncoder
from swinvit.objectives.captioning import load_tokenizer

COLOURS = ["red", "green", "yellow thing", "deep blue thing", "a very " * 5 + "purple thing"]


def copy_block(ours, theirs):
    pairs = [
        (ours.norm1, theirs.norm1),
        (ours.mlp.fc1, theirs.linear1),
        (ours.mlp.fc2, theirs.linear2),
        (ours.attn.proj, theirs.self_attn.out_proj),
    ]
    theirs.self_attn.in_proj_weight, theirs.self_attn.in_proj_bias = ours.attn.qkv.weight, ours.attn.qkv.bias
    if hasattr(ours, "cross_attn"):
        pairs += [
            (ours.cross_norm, theirs.norm2),
            (ours.norm2, theirs.norm3),
            (ours.cross_attn.proj, theirs.multihead_attn.out_proj),
        ]
        theirs.multihead_attn.in_proj_weight.data = torch.cat([ours.cross_attn.q.weight, ours.cross_attn.kv.weight])
        theirs.multihead_attn.in_proj_bias.data = torch.cat([ours.cross_attn.q.bias, ours.cross_attn.kv.bias])
    else:
        pairs.append((ours.norm2, theirs.norm2))
    for source, target in pairs:
        target.load_state_dict(source.state_dict())


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_the_encoder_decoder_matches_torchs():
    torch.manual_seed(0)
    encoder, decoder = TokenEncoder(11, 32, 2, 4), Decoder(11, 32, 2, 4)
    for weight in [*encoder.parameters(), *decoder.parameters()]:
        weight.data += 0.05 * torch.randn_like(weight)
    theirs = torch.nn.Transformer(32, 4, 2, 2, 128, 0.0, "gelu", batch_first=True, norm_first=True)
    for ours, stack in ((encoder, theirs.encoder), (decoder, theirs.decoder)):
        stack.norm.load_state_dict(ours.norm.state_dict())
        for pair in zip(ours.blocks, stack.layers):
            copy_block(*pair)
    source, target = torch.randint(11, (3, 7)), torch.randint(11, (3, 5))
    source_valid, target_valid = (
        torch.arange(7) < torch.tensor([[7], [4], [1]]),
        torch.arange(5) < torch.tensor([[2], [5], [3]]),
    )
    masks = {
        "src_key_padding_mask": ~source_valid,
        "memory_key_padding_mask": ~source_valid,
        "tgt_key_padding_mask": ~target_valid,
    }
    expected = theirs(encoder.embed(source), decoder.embed(target), tgt_mask=torch.ones(5, 5).triu(1).bool(), **masks)
    logits = decoder(target, encoder(source, source_valid), target_valid, source_valid)
    torch.testing.assert_close(logits, decoder.head(expected), atol=1e-5, rtol=0)


def test_it_learns_to_reverse_and_cached_decoding_equals_uncached():
    torch.manual_seed(0)
    encoder, decoder = TokenEncoder(10, 32, 1, 4), Decoder(10, 32, 1, 4)
    optimizer = torch.optim.AdamW([*encoder.parameters(), *decoder.parameters()], 5e-3, fused=True)
    for step in range(500):
        source = torch.randint(1, 10, (64, 6))
        target = F.pad(source.flip(1), (1, 1))  # 0 starts and ends
        optimizer.param_groups[0]["lr"] = 5e-3 * min(1, (500 - step) / 200)
        optimizer.zero_grad()
        F.cross_entropy(decoder(target[:, :-1], encoder(source)).mT, target[:, 1:]).backward()
        optimizer.step()
    memory, tokens = encoder(source := torch.randint(1, 10, (200, 6))), torch.zeros(200, 1, dtype=torch.long)
    for _ in range(7):
        tokens = torch.cat([tokens, decoder(tokens, memory)[:, -1:].argmax(-1)], dim=1)
    assert torch.equal(decoder.greedy(memory, 0, 0, 20), tokens[:, 1:])
    assert (tokens[:, 1:7] == source.flip(1)).all(1).float().mean() > 0.95


def test_captioning_is_the_same_on_two_ranks_and_resumes_exactly(tmp_path, shapes):
    words = dict.fromkeys(["?", *" ".join(COLOURS).split()])
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write_tar(
        tmp_path / "in" / "00000.tar",
        [m for i in range(100) for m in ((f"{i}.jpg", picture(i, i % 5)), (f"{i}.txt", COLOURS[i % 5]))],
    )
    call("pack", tmp_path / "in", tmp_path / "data")
    caption = [
        "train.objective=caption",
        f"caption.tokenizer={tmp_path}/tokenizer.json",
        "caption.depth=1",
        "caption.heads=2",
    ]

    def job(recipe, name, *more):
        return recipe, small(
            recipe, tmp_path / "data", tmp_path / name, *caption, "optim.lr=0.01", "run.val_every=0", *more
        )

    sharded = ["parallel.zero=2", "train.micro_batch_size=2"]
    jobs = [
        job("tiny_vit", "whole", *sharded),
        job("tiny_vit", "resumed", *sharded, "run.stop_at=7"),
        job("tiny_vit", "resumed", *sharded),
    ]
    on_ranks(2, [*jobs, job("tiny_vit", "zero3", "parallel.zero=3")], tmp_path)
    train(*job("tiny_vit", "alone"))
    assert events(tmp_path / "whole", "started")[0]["engine"] == "ZeRO-2"
    for name in ("whole", "zero3"):
        assert series(tmp_path / name) == pytest.approx(series(tmp_path / "alone"), abs=1e-4)
    assert tensor_files(tmp_path / "resumed") == tensor_files(tmp_path / "whole")

    train(*job("tiny_swin", "swin", "train.steps=150"))
    (text,) = EventAccumulator(str(tmp_path / "swin" / "tensorboard")).Reload().Tensors("val/captions/text_summary")
    pairs = [
        line.strip().removesuffix(")").split("  (given: ")
        for line in text.tensor_proto.string_val[0].decode().splitlines()
    ]
    assert len(pairs) == 8 and sum(made[:6] == given[:6] for made, given in pairs) >= 7
    assert (
        call(
            "transfer", tmp_path / "swin", "--task", shapes / "packed", "--shots", 5, "--out", tmp_path / "t", "--json"
        )["results"][0]["mean"]
        > 0.8
    )
    call("export", tmp_path / "swin", tmp_path / "export")
    assert swinvit.load_model(tmp_path / "export").config.num_classes == 0


def test_a_tokenizer_comes_from_the_hub(hub):
    tokenizer = load_tokenizer(hub("google-t5/t5-small", ["tokenizer.json"]))
    assert tokenizer.decode(tokenizer.encode("a tabby cat", add_special_tokens=False).ids) == "a tabby cat"
