"""Saves a tiny Llama and its tokenizer in `model`. The tokenizer has one word, `new`, that the model lacks."""

import tokenizers
import transformers

WORDS = ["<e>", "<s>", "?", "a", "b", "c", "new"]

words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
special = {"eos_token": "<e>", "pad_token": "<e>", "bos_token": "<s>", "unk_token": "?"}
transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained("model")
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
config = transformers.LlamaConfig(vocab_size=len(WORDS) - 1, eos_token_id=0, bos_token_id=1, **sizes)
transformers.LlamaForCausalLM(config).save_pretrained("model")
