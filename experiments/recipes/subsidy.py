"""A transform with advantages of its own: the policy heeds a subsidy that the critic leaves out.

So `policy.value` and the log still count real money alone. `trajectory.advantages` charges the
subsidy for time just as the run charges its rewards, whether it discounts or averages.

python -m experiments.recipes.subsidy
"""

import jaxgae

MEDIUM, ACCEPT, SUBSIDY = 1, 1, 18.0


def with_subsidy(trajectory):
    subsidy = SUBSIDY * ((trajectory.observation == MEDIUM) & (trajectory.action == ACCEPT))
    # Offers are independent, so what a subsidy will bring later is the same in every next state.
    extra = trajectory.advantages(reward=subsidy, value=0, next_value=0)
    return trajectory.replace(advantage=trajectory.advantages() + extra)


def main(*overrides):
    config = jaxgae.Config.load(
        "job_selection", "total_steps=131072", "eval.episodes=0", *overrides
    )
    return jaxgae.train(config, transform=with_subsidy).policy().act([0, 1, 2])[0].tolist()


if __name__ == "__main__":
    print("accepts each type of job, discounted:", main())
    print("and on average:", main("time.objective=average"))
