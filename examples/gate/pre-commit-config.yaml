repos:
  - repo: local
    hooks:
      - id: maskspec
        name: maskspec
        entry: maskspec check masks.py:make_mask --as causal_mask
        language: system
        files: ^masks\.py$
        pass_filenames: false
