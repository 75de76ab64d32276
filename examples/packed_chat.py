"""Answers a question with SmolLM2-135M-Instruct as Q4_K_M, whose weights stay packed and mapped.

It needs the `transformers` extra, and downloads 105 MB. The arguments may name another folder or
repository, and a GGUF file there.
"""

import sys

import transformers

import ndlayout as nl

SMOLLM2 = "bartowski/SmolLM2-135M-Instruct-GGUF", "SmolLM2-135M-Instruct-Q4_K_M.gguf"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]

home, file = sys.argv[1:] or SMOLLM2
model = nl.torch.from_pretrained(home, gguf_file=file)
tokenizer = transformers.AutoTokenizer.from_pretrained(home, gguf_file=file)
prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=32)[0]))
