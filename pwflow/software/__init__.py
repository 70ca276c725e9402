"""What tasks ask for, read on the master; and the folders or buckets that keep bundles and archives."""
