# Put in your own machines. Each must be reachable by ssh with no password, see this folder at the same path,
# and have python3, bowtie2, samtools and bcftools.
# If they cannot see this folder, add `storage: staged`, and pwflow sends the files.
hosts:
  - name: node[1-2]     # cores are detected
  - name: inner1
    cores: 4
    branch: gateway     # reached through a branch process on this machine
