task: answer
dataset_path: json
dataset_kwargs:
  data_files:
    test: answer.jsonl
test_split: test
output_type: generate_until
description: "Question: What is the capital of Spain?\nAnswer: Madrid\n\n"
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: answer
generation_kwargs:
  until: ["\n", "."]
  max_gen_toks: 16
  do_sample: false
filter_list:
  - name: trimmed
    filter:
      - function: remove_whitespace
      - function: take_first
metric_list:
  - metric: exact_match
    ignore_case: true
