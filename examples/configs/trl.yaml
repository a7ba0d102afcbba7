model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
dtype: bfloat16
dataset_name: my-data
output_dir: llama-dora

use_peft: true
use_dora: true
lora_target_modules: all-linear
load_in_4bit: true

max_length: 2048
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 2.0e-4
