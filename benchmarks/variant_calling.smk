"""examples/variant-calling for Snakemake, with the same tasks and commands."""

DATA = "/usr/share/doc/bowtie2/examples"
CHUNKS = 8
REGIONS = 4
INDEX = expand("work/ref.{part}.bt2", part=[1, 2, 3, 4, "rev.1", "rev.2"])

wildcard_constraints:
    chunk=r"\d+",
    region=r"\d+",

rule gather:
    input: expand("work/calls/{region}.bcf", region=range(REGIONS))
    output: "calls.vcf"
    shell: "bcftools concat -Ov -o {output} {input}"

rule reference:
    input: DATA + "/reference/lambda_virus.fa.gz"
    output: "work/ref.fa"
    shell: "gzip -dc {input} > {output}"

rule faidx:
    input: "work/ref.fa"
    output: "work/ref.fa.fai"
    shell: "samtools faidx {input}"

rule index:
    input: "work/ref.fa"
    output: INDEX
    log: "work/logs/index.log"
    shell: "bowtie2-build {input} work/ref &> {log}"

rule split:
    input: DATA + "/reads/reads_{mate}.fq.gz"
    output: "work/reads/{chunk}_{mate}.fq"
    shell: "gzip -dc {input} | awk 'int((NR - 1) / 4) % {CHUNKS} == {wildcards.chunk}' > {output}"

rule align:
    input: reads=expand("work/reads/{{chunk}}_{mate}.fq", mate=[1, 2]), built=INDEX
    output: "work/aligned/{chunk}.bam"
    log: "work/logs/{chunk}.log"
    shell:
        "(bowtie2 -p {threads} -x work/ref --rg-id s --rg SM:s -1 {input.reads[0]} -2 {input.reads[1]}"
        " | samtools sort -o {output}) &> {log}"

rule merge:
    input: expand("work/aligned/{chunk}.bam", chunk=range(CHUNKS))
    output: "work/all.bam"
    shell: "samtools merge -c -p {output} {input}"

rule bai:
    input: "work/all.bam"
    output: "work/all.bam.bai"
    shell: "samtools index {input}"

rule call:
    input: bam="work/all.bam", bai="work/all.bam.bai", ref="work/ref.fa", fai="work/ref.fa.fai"
    output: "work/calls/{region}.bcf"
    shell:
        """read -r contig length _ < {input.fai}; size=$((length / {REGIONS} + 1)); n={wildcards.region}
        bcftools mpileup -Ou -f {input.ref} -r $contig:$((n * size + 1))-$(((n + 1) * size)) {input.bam} |
            bcftools call -mv --ploidy 1 -Ob -o {output}"""
