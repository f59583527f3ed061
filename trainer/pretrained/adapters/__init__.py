"""One Hugging Face adapter a family. A family's name is also its `model_type`."""

from trainer.pretrained.adapters.bert import BERT
from trainer.pretrained.adapters.gpt2 import GPT2
from trainer.pretrained.adapters.gptj import GPTJ
from trainer.pretrained.adapters.llama import LLAMA
from trainer.pretrained.adapters.t5 import T5

ADAPTERS = {"gpt2": GPT2, "gptj": GPTJ, "llama": LLAMA, "t5": T5, "bert": BERT}
