"""The text of `--help`."""

from __future__ import annotations

from pwflow.config.settings import Settings
from pwflow.config.units import show_size

_TEXT = """\
pwflow: make for clusters

Usage: pwflow [-f FILE] [-j [N | HOSTS.yml]] [options] [name=value] [target]...

Builds the targets, running only the tasks that are out of date. With no target
it builds the task named 'default', else the first one declared.

  pwflow                   build on all local cores, or inside a batch job
                           on all that it was granted
  pwflow -n                show what would run, and why
  pwflow -j hosts.yml      build on the hosts of a cluster, over SSH
  pwflow depth=30 a.vcf    set a param() and build one file

With a Makefile and no Workflowfile it behaves as GNU make does, and also takes
make's -e -i -I -l -L -o -O -p -r -R -w, --eval, --trace and their long forms.

What and where:
  -f, --file FILE          the workflow (Workflowfile, Workflowfile.py)
  -C, --directory DIR      change to DIR first
  -j, --jobs [N | HOSTS]   use N local cores, or the hosts in a hosts file
  -F, --hosts FILE         use the hosts in FILE, whatever its name

Look without building:
  -n, --dry-run            list the tasks that would run, each with its reason
  -q, --question           print nothing; exit 1 if there is work to do
  -T, --tasks              list the tasks and their descriptions
  -P, --prerequisites      list what each task needs
      --why TARGET         explain why TARGET would run, or would not
      --graph FILE         draw the graph: .svg .png .dot .mmd .graphml .json
      --fold N             draw rules, not tasks, if there are over N (60)
      --check-hosts        try each host before a long run
      --show-config        print each setting and where it came from

Look at the running or last run, from any terminal:
      --status             how far it is, and what has failed
      --watch              the same, kept current until the run ends
      --log TASK           a task's attempts and output, and how to repeat it
      --runs               list the runs that are kept
      --json               any of these four as JSON
      --report FILE.html   timelines, usage and findings, in one file
      --compare RUN        set that run beside it in the report
      --export FILE        the attempts, as .csv, .trace.json or .wf.json
      --run RUN            look at this one: a number or name from --runs

Redo, accept, remove:
  -B, --always-make        redo everything that the targets need
      --force              redo just the named targets
  -W, --what-if FILE       act as if FILE had changed
  -t, --touch              accept the existing outputs as up to date
      --clean              remove what the workflow made (try -n first)
      --ask-over TIME      ask before a changed action redoes this much (1h)
  -y, --yes                do not ask
      --hash-limit SIZE    compare inputs by content up to this size ({hash_size})

When a task fails:
  -k, --keep-going         go on with all that does not depend on it
      --on-failure HOW     the other tasks: wait, kill or continue ({on_failure})
      --retry N            extra attempts (1 with several hosts, else 0)
      --failed-target HOW  what it wrote: rename, delete or leave ({failed_target})
      --grace TIME         from TERM to KILL, when a task is stopped ({grace:g}s)

Hosts:
      --host-failures N    retire a host after over N failures in a row ({host_failures})
      --heartbeat TIME     between signs of life; 6 missed lose a host ({heartbeat:g}s)
      --connect-timeout TIME
                           how long a host may take to answer at first ({connect_timeout:g}s)
      --launches N         SSH logins in progress at once ({launches})
      --file-wait TIME     for an input made on another host to appear ({file_wait:g}s)
      --clear-mounts       unmount the Gfarm mounts that a crash left behind
      --pass-env NAMES     give tasks only these variables, as in 'PATH,OMP_*'
      --launcher HOW       start workers by ssh, srun or mpirun (srun in Slurm)
      --listen             let workers join, and write .pwflow/ticket for them
      --listen-on ADDR:PORT
                           where to listen (every address, a free port)
      --join TICKET        work for the run that wrote TICKET; -j N limits it
      --drain HOST         have HOST finish its tasks and leave the run

Scheduling:
      --queue POLICY       critical, lifo, fifo or lifo-hrf ({queue})
      --no-affinity        place tasks with no regard to where their inputs are
      --no-steal           an idle host takes no task whose inputs are elsewhere
      --partition          split the graph over the hosts first (needs METIS)
      --speculate [POLICY] race copies of atomic tasks on other hosts: late,
                           small:SECONDS or learned[:FILE] (late)
      --limit NAME=N       units of a resource that tasks claim with uses=

Ask what a run would take, on a pretend cluster:
      --simulate           of this workflow, of --run RUN, or of
      --from-trace FILE    a trace in WfFormat; --json serves scripts
      --cluster SIZES      hosts x cores to compare, as in 4x16,8x16:64G
      --policy POLICIES    to compare, as in critical,fifo,late,lifo+small:20
      --bandwidth SIZE     bytes a second, for inputs on another host
      --failure-rate P     the share of attempts that fail
      --slowdown HOW       pareto:MIN,SHAPE, lognormal:SIGMA, uniform:LOW,HIGH
                           or hosts:N,FACTOR
      --arrivals LOADS     independent parts arrive at random, at this load
      --seeds N | A-B      how many, or which (20)
      --plot FILE.html     draw the results
      --train FILE         learn a table for --speculate learned

Software and archives:
      --software PATH      the environment of tasks that name none
      --software-dir DIR   where hosts keep environments (.pwflow/software)
      --software-cache URL keep built ones in this folder or bucket too
      --container-engine NAME
                           apptainer, singularity, podman or docker
      --build-software     build environments and fetch images; run no task
      --clean-software     remove those that the workflow does not name
      --archive URL        store each run's log, report and parameters there
      --archive-outputs GLOB
                           and these outputs; it may be repeated
      --trial NAME         file this run under NAME in the archive
      --archive-pending    store the runs whose archiving failed

Output:
  -s, --silent             do not print the tasks as they run
      --keep-runs N        run logs kept in .pwflow/ ({keep_runs})
      --completion SHELL   print the completion script for bash or zsh
  -h, --help               print this text
  -v, --version            print the version

Defaults are in brackets. A TIME is like 90, 10m or 1h30m; a SIZE like 64K.
Settings can also stand in pwflow.yml, as in 'host_failures: 2'; a flag wins.
Exit status: 0 done, 1 work to do (-q), 2 failed or refused, 128+N signal N.
"""


def help_text() -> str:
    defaults = Settings()
    return _TEXT.format(hash_size=show_size(defaults.hash_limit), **defaults._asdict())
