# The tools come from the extra `lint`, so that they are the ones that .ci/run uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: system
        types_or: [python, jupyter, markdown]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^demo_optax/
        pass_filenames: false
