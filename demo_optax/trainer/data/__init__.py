"""From a lab's files to shards of tokens, and from those to a site's batches."""
