# Three hosts that share this folder, and can log in to each other.
hosts:
  - name: node[1-3]
    cores: 2
