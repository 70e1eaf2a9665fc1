"""Two steps of a tiny model of a well-known family, with dropout and AdamW as they come."""

import sys
from types import SimpleNamespace

import torch
import transformers
from torch import nn

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def bert():
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=100, **SIZES))
    tokens, lengths = torch.randint(100, (4, 12)), torch.tensor([[12], [9], [5], [12]])
    return model, {"input_ids": tokens, "attention_mask": torch.arange(12) < lengths, "labels": tokens}


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=100, decoder_start_token_id=0, **sizes)
    batch = {"input_ids": torch.randint(100, (4, 12)), "labels": torch.randint(100, (4, 7))}
    return transformers.T5ForConditionalGeneration(config), batch


def vit():
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=16, patch_size=4, num_labels=5, **SIZES)
    )
    return model, {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.randint(5, (4,))}


def language_model(model):
    tokens = torch.randint(100, (4, 12))
    return model, {"input_ids": tokens, "labels": tokens}


def gpt2():
    return language_model(
        transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=4))
    )


def llama():
    return language_model(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **SIZES)))


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=5)
    batch = {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(5, (4,))}
    return transformers.ResNetForImageClassification(config), batch


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers, self.head = (
            nn.Embedding(100, 16),
            nn.LSTM(16, 16, 2, dropout=0.1),
            nn.Linear(16, 100),
        )

    def forward(self, input_ids, labels):
        scores = self.head(self.layers(self.embedding(input_ids))[0])
        return SimpleNamespace(loss=nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten()))


def lstm():
    return language_model(Recurrent())


def main(family):
    torch.manual_seed(0)
    model, batch = {make.__name__: make for make in [bert, t5, vit, gpt2, llama, resnet, lstm]}[family]()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


if __name__ == "__main__":
    main(sys.argv[1])
