"""Other tools' models, as plans of ours."""
