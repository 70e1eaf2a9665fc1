"""Two steps of a tiny model of a well-known family, with dropout and AdamW as they come."""

import sys

import torch
import transformers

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


def main(family):
    torch.manual_seed(0)
    model, batch = {"bert": bert, "t5": t5, "vit": vit}[family]()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


if __name__ == "__main__":
    main(sys.argv[1])
