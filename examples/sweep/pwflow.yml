software: requirements.txt
software_cache: work/bundles
archive: archive
archive_outputs: [ranking.csv]
