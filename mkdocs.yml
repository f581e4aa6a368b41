site_name: sparsebn
site_dir: build/manual
theme: readthedocs
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            # Inherited constructors are out of a static reader's sight, so test_docs checks the
            # parameters against the real signatures.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
