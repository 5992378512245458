"""Other tools' formats, each with its import and export."""
