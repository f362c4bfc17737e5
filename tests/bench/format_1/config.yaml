format: 1
problems: [branin]
methods: [random]
radius: 1
initial: 4
steps: 3
seeds: 1
