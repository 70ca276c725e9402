"""The texts of `--help`, which fits one screen, and of `--help all`."""

from __future__ import annotations

from pwflow.config.settings import Settings
from pwflow.config.units import show_size


def help_text(everything: bool) -> str:
    if not everything:
        return _USAGE + _COMMON
    defaults = Settings()
    return _USAGE + _ALL.format(hash_size=show_size(defaults.hash_limit), **defaults._asdict())


_USAGE = """\
Usage: pwflow [options] [name=value]... [target]...

Builds the targets of a Workflowfile or Makefile, running only what is out of
date. A target is a file, a task, a rule's name or a glob; the default is the
task 'default', else the first one. name=value sets a param().

"""
_COMMON = """\
  -f FILE              the workflow (Workflowfile, else a Makefile)
  -j N, -j HOSTS.yml   use N cores, or a cluster (all cores here, or the job's)
  -n                   show what would run, and why
  -k                   after a failure, go on with all that does not need it
  -T                   list the tasks and rules
  --force TARGET       redo it, although it is up to date
  -t                   accept the existing outputs as up to date
  --clean              remove what the workflow made (try -n first)
  --detach             leave the run going; then --watch, --wait or --cancel
  --status             how far the run is, and what has failed
  --log TASK           a task's output, and how to repeat it
  --how FILE           what made a file, back to the sources
  --report FILE.html   the run's timelines, usage and findings
  --check-hosts        try a new site, and say what to change

'pwflow --help all' lists every option.
"""
_ALL = """\
With a Makefile and no Workflowfile it behaves as GNU make does, and also takes
make's -e -i -I -l -L -o -O -p -r -R -w, --eval, --trace and their long forms.

What and where:
  -f, --file FILE          the workflow (Workflowfile, Workflowfile.py)
  -C, --directory DIR      change to DIR first
  -j, --jobs [N | HOSTS]   use N local cores, or the hosts in a hosts file
  -F, --hosts FILE         use the hosts in FILE, whatever its name
      --profile NAME       use these settings of pwflow.yml's 'profiles'
      --params FILE        values for param(), in YAML or JSON
      --set RULE.KEY=VALUE a rule's resources, as in align.mem=64G

Look without building:
  -n, --dry-run            list the tasks that would run, each with its reason
  -q, --question           print nothing; exit 1 if there is work to do
  -T, --tasks              list the tasks and their descriptions
  -P, --prerequisites      list what each task needs
      --why TARGET         explain why TARGET would run, or would not
      --how FILE           what made it, back to the sources; it takes --json
      --graph FILE         draw the graph: .svg .png .dot .mmd .graphml .json
      --fold N             draw rules, not tasks, if there are over N (60)
      --check-hosts        try each host before a long run
      --show-config        print each setting and where it came from

Runs that outlive the terminal:
      --detach             plan, print the run's name, and leave it going
      --wait               wait for a run's end, and exit with its status
      --cancel             stop a run as Ctrl-C would, from any login node
      --linger TIME        how long a detached run's tasks outlive it (24h)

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
      --prune              remove only what it no longer makes, and old copies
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
      --launcher HOW       start workers by ssh, srun, qrsh or mpirun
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

Results, software and archives:
      --cache FOLDER|URL   take results from there, and store new ones there
      --cache-trim SIZE    drop its least recently used entries, down to SIZE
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
  -h, --help [all]         print the common options, or this text
  -v, --version            print the version

Defaults are in brackets. A TIME is like 90, 10m or 1h30m; a SIZE like 64K.
Settings can also stand in pwflow.yml, as in 'host_failures: 2'; a flag wins.
Exit status: 0 done, 1 work to do (-q), 2 failed or refused, 128+N signal N.
"""
