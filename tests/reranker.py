"""A real cross-encoder, run with NumPy. As a script, it fetches the model."""

import math

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
FILES = ["tokenizer.json", "model.safetensors"]
LAYERS, HEADS = 6, 12


class CrossEncoder:
    def __init__(self) -> None:
        words, weights = (hf_hub_download(MODEL, it, local_files_only=True) for it in FILES)
        self.tokenizer, self.weights = Tokenizer.from_file(words).compile(), load_file(weights)

    def dense(self, name: str, x: np.ndarray) -> np.ndarray:
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def normed(self, name: str, x: np.ndarray) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * self.weights[f"{name}.LayerNorm.weight"] + self.weights[f"{name}.LayerNorm.bias"]

    def layer(self, name: str, x: np.ndarray) -> np.ndarray:
        query, key, value = (
            self.dense(f"{name}.attention.self.{it}", x).reshape(len(x), HEADS, -1).swapaxes(0, 1)
            for it in ("query", "key", "value")
        )
        shares = np.exp(query @ key.swapaxes(1, 2) / math.sqrt(query.shape[-1]))
        seen = (shares / shares.sum(-1, keepdims=True) @ value).swapaxes(0, 1).reshape(x.shape)
        output = f"{name}.attention.output"
        x = self.normed(output, x + self.dense(f"{output}.dense", seen))
        wide = self.dense(f"{name}.intermediate.dense", x)
        wide = wide * (1 + np.vectorize(math.erf)(wide / math.sqrt(2))) / 2
        return self.normed(f"{name}.output", x + self.dense(f"{name}.output.dense", wide))

    def score(self, query: str, text: str) -> float:
        first, second = (list(self.tokenizer.encode(it).ids) for it in (query, text))
        ids, kinds = first + second[1:], [0] * len(first) + [1] * (len(second) - 1)
        parts = {"word": ids, "token_type": kinds, "position": list(range(len(ids)))}
        x = sum(
            self.weights[f"bert.embeddings.{it}_embeddings.weight"][own]
            for it, own in parts.items()
        )
        x = self.normed("bert.embeddings", x)
        for nth in range(LAYERS):
            x = self.layer(f"bert.encoder.layer.{nth}", x)
        return float(self.dense("classifier", np.tanh(self.dense("bert.pooler.dense", x[0])))[0])


if __name__ == "__main__":
    for name in FILES:
        hf_hub_download(MODEL, name)
