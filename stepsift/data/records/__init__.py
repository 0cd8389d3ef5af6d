"""Reading the prompt, candidates and gold of one record, given its layout."""
