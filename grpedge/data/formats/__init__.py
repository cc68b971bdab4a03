"""One reader for each label format. Each turns files into `Annotation`s and knows nothing of folders."""
